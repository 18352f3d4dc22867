"""One store as the runtime uses it: its slots, its deadline, and what follows when it fails."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, cast

import anyio
import torch

from akv.backends import CachedReads, Region, Store
from akv.cache.device import HOST
from akv.cache.holds import Hold
from akv.copy.slots import SlotMemory
from akv.log import log
from akv.protocol.request import Held
from akv.settings import StoreSettings
from akv.ticket import Ticket

Direction = Literal["fetch", "publish"]
DIRECTIONS: tuple[Direction, ...] = "fetch", "publish"

_FIRST_REST, _LONGEST_REST = 1.0, 30.0
_WARN_EVERY = 1.0
_PUBLISHING = 4  # that ask and copy at once
_T = TypeVar("_T")


@dataclass(eq=False)
class Slot:
    """Staging for one batch. It is free again when its user, its call and its copy have let go."""

    address: int
    size: int
    ticket: Ticket
    returned: Callable[[int], None]
    holders: int = 0
    lent: float = field(default_factory=time.monotonic)

    def keep(self) -> Callable[[], None]:
        """Return what lets go."""
        self.holders += 1
        return self._let_go

    def _let_go(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.returned(self.address)


@dataclass
class _Lane:
    """One direction of a store. A full disk must not stop its reads."""

    free: list[int] = field(default_factory=list)  # the addresses of slots
    slots: anyio.Semaphore = field(default_factory=lambda: anyio.Semaphore(0))
    leased: int = 0  # bytes of the engine's pages
    overdue: int = 0  # calls
    rest: float = 0.0
    resting_until: float = -math.inf


class Tier:
    """Its calls return `None` for a store that fails, is late or is resting. They never raise."""

    def __init__(self, store: Store, settings: StoreSettings, name: str) -> None:
        self.store, self.settings, self.name = store, settings, name
        self.counts = Counter[str]()
        self.lanes = {direction: _Lane() for direction in DIRECTIONS}
        self.slots = 0  # in each direction
        self.publishing = anyio.Semaphore(_PUBLISHING)
        self.stopped = self.reads_cached = False
        self._hold: Hold | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._in_doubt: dict[Slot, str] = {}  # with the proof that each lacks
        self._closing: asyncio.Task[None] | None = None
        self._warned = -math.inf

    async def start(
        self, slot_bytes: int, directions: Sequence[Direction], device: torch.device = HOST
    ) -> None:
        count = max(1, self.settings.staging_bytes // (len(directions) * slot_bytes))
        total = len(directions) * count
        memory = await anyio.to_thread.run_sync(SlotMemory, total, slot_bytes, HOST, device)
        self._memory, self._hold = memory, Hold(f"the store {self.name}", self.store, memory)
        for number, direction in enumerate(directions):
            free = [memory.address_of(number * count + slot) for slot in range(count)]
            self.lanes[direction] = _Lane(free, anyio.Semaphore(count, fast_acquire=True))
        self.slots = count
        await self.store.start([Region(memory.address, total * slot_bytes)])
        self.reads_cached = getattr(self.store, "reads_cached", False)

    def read_cached(self, name: str, buffer: memoryview) -> bool:
        """See `CachedReads`. Any thread may call this."""
        try:
            return cast(CachedReads, self.store).read_cached(name, buffer)
        except Exception as error:  # its ordinary reads will show whether the store is broken
            self.reads_cached = False
            log("warning", "cached_reads_stopped", store=self.name, cause=repr(error))
            return False

    def serves(self, direction: Direction) -> bool:
        lane = self.lanes[direction]
        return not (self.stopped or lane.overdue or time.monotonic() < lane.resting_until)

    async def wait_for_slot(self, direction: Direction) -> bool:
        """After true, use `slot` at once."""
        with anyio.move_on_after(self.settings.timeout if self.serves(direction) else 0):
            await self.lanes[direction].slots.acquire()
            return True
        return False

    def take_spare_slot(self, direction: Direction) -> bool:
        """Like `wait_for_slot`, but only if one is free now."""
        if spare := bool((slots := self.lanes[direction].slots).value):
            slots.acquire_nowait()
        return spare

    @contextmanager
    def slot(self, direction: Direction, ticket: Ticket) -> Iterator[Slot]:
        lane = self.lanes[direction]

        def returned(address: int) -> None:
            lane.free.append(address)
            lane.slots.release()

        slot = Slot(lane.free.pop(), self._memory.slot_bytes, ticket, returned)
        let_go = slot.keep()
        try:
            yield slot
        finally:
            let_go()

    def call(
        self, direction: Direction, work: Callable[[Store], Awaitable[_T]], slot: Slot | None = None
    ) -> "asyncio.Future[_T | None]":
        """Start a call. Cancelling the answer leaves the call running, with its slot."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[_T | None] = loop.create_future()
        if self.serves(direction):
            self.counts["calls"] += 1
            running = self._run(direction, work, answer, slot, slot.keep() if slot else None)
            self._calls.add(task := loop.create_task(running, context=Context()))
            task.add_done_callback(self._calls.discard)
        else:
            answer.set_result(None)
        return answer

    def warn(self, event: str, **fields: object) -> None:
        if (now := time.monotonic()) >= self._warned + _WARN_EVERY:
            self._warned = now
            log("warning", event, store=self.name, **fields)

    def held(self) -> list[Held]:
        return [
            Held(
                slot.ticket,
                self.name,
                "slot",
                slot.size,
                missing,
                time.monotonic() - slot.lent,
            )
            for slot, missing in self._in_doubt.items()
        ]

    async def settle(self) -> None:
        """Give the calls that are running their time."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=self.settings.timeout)

    async def close(self) -> bool:
        """Say whether it has shut down clean. If not, its memory is held for good."""
        if self._hold is not None:
            await asyncio.wait([self._stop()], timeout=self.settings.timeout)
        if self._hold is not None:
            self._hold.keep()
        return self._hold is None

    def _stop(self) -> asyncio.Task[None]:
        self.stopped = True
        self._closing = self._closing or asyncio.create_task(self._close(), context=Context())
        return self._closing

    async def _close(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls)
        try:
            await self.store.close()
        except Exception as error:
            log("error", "store_not_closed", store=self.name, cause=repr(error))
        else:
            assert self._hold is not None
            self._hold.release()
            self._hold = None
            self._in_doubt.clear()

    async def _run(
        self,
        direction: Direction,
        work: Callable[[Store], Awaitable[Any]],
        answer: asyncio.Future[Any],
        slot: Slot | None,
        let_go: Callable[[], None] | None,
    ) -> None:
        lane, timeout, late, result = self.lanes[direction], self.settings.timeout, False, None

        def give_up() -> None:
            nonlocal late
            late, lane.overdue = True, lane.overdue + 1
            self._failed(direction, f"no answer within {timeout:g} s")
            if slot is not None:
                self._in_doubt[slot] = "the end of the store's call"
            _resolve(answer, None)

        timer = asyncio.get_running_loop().call_later(timeout, give_up)
        try:
            result = await work(self.store)
            # Asking proves less than moving, unless asking is all that is ever done.
            lane.rest = lane.rest if late or (slot is None and self.slots) else 0.0
        except OSError as error:
            if not late:
                self._failed(direction, f"{type(error).__name__}: {error}")
        except Exception as error:
            log("error", "store_stopped", store=self.name, cause=repr(error))
            self.counts["errors"] += 1
            self._stop()
            if slot is not None:
                self._in_doubt[slot] = "the closing of the store"
            return
        finally:
            timer.cancel()
            lane.overdue -= late
            _resolve(answer, result)
        if slot is not None and let_go is not None:
            self._in_doubt.pop(slot, None)
            let_go()

    def _failed(self, direction: Direction, cause: str) -> None:
        """Rest, so that a store that is down does not cost every request its timeout."""
        lane, now = self.lanes[direction], time.monotonic()
        self.counts["errors"] += 1
        if now >= lane.resting_until:  # the calls that were running with the first count as one
            lane.rest = min(max(2 * lane.rest, _FIRST_REST), _LONGEST_REST)
            lane.resting_until = now + lane.rest
            fields = {"store": self.name, "direction": direction, "rest": lane.rest}
            log("warning", "store_failed", **fields, cause=cause)


def _resolve(answer: asyncio.Future[Any], result: object) -> None:
    if not answer.done():
        answer.set_result(result)
