"""The queue of a pool's calls that wait for pages. A change wakes only those that can now go on."""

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

_WOKEN_AT_ONCE = 32  # this bounds the work in one turn of a loop


class Waiter:
    """One call of the pool that may have to wait.

    Attributes:
        running: The call is for a request that has pages already, so it goes before new requests.
        levels: While the call is parked, the number of free pages that it needs in each supply. Any
            one of those supplies is enough.
        freed_in: The space in which one of the request's pages was freed during the call, if any.
    """

    def __init__(self, number: int, *, running: bool) -> None:
        self.number, self.running = number, running
        self.wakeup = Wakeup()
        self.levels: Mapping[Supply, int] = {}
        self.watching = False
        self.freed_in: PageSpace | None = None

    def released(self, _count: int) -> None:
        self.wakeup.set()

    def check_owned(self) -> None:
        if self.freed_in is not None:
            raise PageError(f"the request's pages{self.freed_in.label} were freed during this call")


class Waiters:
    """Parks each call in a line for the supply that it lacks, with the smallest need first.

    A woken call takes its pages itself, on its own loop, so a call that is cancelled has taken
    none. Until it has tried, those pages count as promised to it and wake no other call. Every
    method but `enter` is called under the lease table's lock.
    """

    def __init__(self, leases: LeaseTable) -> None:
        self._leases = leases
        self._numbers = itertools.count()
        self._parked: dict[int, Waiter] = {}
        # A line is a sorted list of (level, waiter's number). Each supply has one line for running
        # requests and one for new requests.
        self._lines = defaultdict[tuple[bool, Supply], list[tuple[int, int]]](list)
        self._woken: dict[Waiter, tuple[Supply, int]] = {}
        self._packing: set[Waiter] = set()  # the calls with domain="pack"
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
        """Make a call fail if one of its `owned` pages is freed, since another request may take it.

        The call also wakes when one of its `dropped` pages is released, since it could then reuse
        that page.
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
            waiter.freed_in = space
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
        """Wake the calls that can go on. If any cannot, ask optional leases to give way."""
        if not self._parked:
            return
        if grown:  # there may be a new domain, in whose line no call is parked yet
            for waiter in self._packing:
                waiter.wakeup.set()
        while len(self._woken) < _WOKEN_AT_ONCE and (first := self._first_that_fits()):
            waiter, supply, level = first
            self._withdraw(waiter)
            if waiter.wakeup.set():
                self._woken[waiter] = supply, level
                self._promised[supply] += level
        if self._parked:
            self._leases.reclaim_freed()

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
