"""The calls of a pool that wait. A change wakes only those that it lets through."""

import itertools
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from akv.cache.layout import Ints, present
from akv.cache.leases import LeaseTable
from akv.cache.loops import Wakeup
from akv.cache.placement import Supply
from akv.cache.space import PageSpace
from akv.cache.watchers import Watchers
from akv.errors import PageError

_WOKEN_AT_ONCE = 32  # which bounds one turn of a loop


class Waiter:
    """One call of the pool.

    Attributes:
        running: It changes a request that has pages already, which goes before a new one.
        levels: While it is parked, how many free pages in any one supply would let it through.
    """

    def __init__(self, number: int, *, running: bool) -> None:
        self.number, self.running = number, running
        self.wakeup = Wakeup()
        self.levels: Mapping[Supply, int] = {}
        self.watching = False
        self.robbed: PageSpace | None = None  # where a page of its request has been freed

    def released(self, _count: int) -> None:
        self.wakeup.set()

    def check_owned(self) -> None:
        if self.robbed is not None:
            raise PageError(f"the request's pages{self.robbed.label} were freed during this call")


class Waiters:
    """Parks each call in line for the supply that it is short of, the smallest need first.

    A woken call takes its pages itself, on its own loop, so one that is cancelled has taken none.
    Until it has tried, those pages count as promised, and wake no other. All but `enter` is called
    under the lease table's lock.
    """

    def __init__(self, leases: LeaseTable) -> None:
        self._leases = leases
        self._numbers = itertools.count()
        self._parked: dict[int, Waiter] = {}
        # Each line holds levels and numbers. There is one for running requests, and one for new.
        self._lines = defaultdict[tuple[bool, Supply], list[tuple[int, int]]](list)
        self._woken: dict[Waiter, tuple[Supply, int]] = {}
        self._packing: set[Waiter] = set()  # those that any one domain would do for
        self._promised = Counter[Supply]()
        self._owners = {space: Watchers[Waiter]() for space in leases.spaces}

    @contextmanager
    def enter(self, *, running: bool) -> Iterator[Waiter]:
        waiter = Waiter(next(self._numbers), running=running)
        try:
            yield waiter
        finally:
            with self._leases.lock:
                self._withdraw(waiter)
                for space, owners in self._owners.items() if waiter.watching else ():
                    owners.discard(waiter)
                    space.on_release.discard(waiter.released)
                self.wake()

    def watch(self, waiter: Waiter, owned: Sequence[Ints], dropped: Sequence[Ints] = ()) -> None:
        """Have the call fail if a page that it owns is freed, and so may be another's.

        It also wakes when a page that it would drop is released, since it could then use that one.
        """
        if not waiter.watching:
            waiter.watching = True
            for space, table in zip(self._leases.spaces, owned, strict=True):
                self._owners[space].add(waiter, present(table))
            for space, pages in zip(self._leases.spaces, dropped, strict=False):
                space.on_release.add(waiter.released, pages)

    def note_freed(self, space: PageSpace, pages: Ints) -> None:
        self._leases.note_freed(space, pages)
        for waiter in self._owners[space].of(pages):
            waiter.robbed = space
            waiter.wakeup.set()

    def park(self, waiter: Waiter, shortfalls: Mapping[Supply, int], *, packs: bool) -> None:
        self._withdraw(waiter)
        if packs:
            self._packing.add(waiter)
        waiter.levels = {supply: supply.free + short for supply, short in shortfalls.items()}
        self._parked[waiter.number] = waiter
        for supply, level in waiter.levels.items():
            insort(self._lines[waiter.running, supply], (level, waiter.number))
        self.wake()

    def wake(self, grown: bool = False) -> None:
        """Wake the calls that can go on. If others cannot, optional work must give way to them."""
        if not self._parked:
            return
        if grown:  # a new domain may have come, in whose line nobody stands
            for waiter in self._packing:
                waiter.wakeup.set()
        while len(self._woken) < _WOKEN_AT_ONCE and (first := self._first_that_fits()):
            waiter, supply, level = first
            self._withdraw(waiter)
            if waiter.wakeup.set():
                self._woken[waiter] = supply, level
                self._promised[supply] += level
        if self._parked:
            self._leases.press()

    def _first_that_fits(self) -> tuple[Waiter, Supply, int] | None:
        fitting = [
            (self._parked[line[0][1]], supply, line[0][0])
            for (_, supply), line in self._lines.items()
            if line and line[0][0] <= supply.free - self._promised[supply]
        ]
        return min(fitting, key=lambda each: (not each[0].running, each[0].number), default=None)

    def _withdraw(self, waiter: Waiter) -> None:
        self._packing.discard(waiter)
        if promise := self._woken.pop(waiter, None):
            self._promised[promise[0]] -= promise[1]
        if self._parked.pop(waiter.number, None):
            for supply, level in waiter.levels.items():
                line = self._lines[waiter.running, supply]
                del line[bisect_left(line, (level, waiter.number))]
