"""Making calls into one store, with a deadline, and dealing with those that fail."""

import asyncio
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar, cast

import anyio
import torch

from akv.backends import CachedReads, Region, Store
from akv.backends.store import Evicting, Limited
from akv.cache.device import HOST
from akv.cache.keepalive import KeepAlive
from akv.copy.slots import HostSlots
from akv.errors import AkvError, ConfigError, error_text
from akv.log import log
from akv.outcomes import Held, Shortfall
from akv.pauses import pauses
from akv.prefix.batches import StoreEntry
from akv.prefix.breaker import CircuitBreaker
from akv.prefix.events import EventFeed, ReportedPages
from akv.prefix.shortages import is_shortage
from akv.prefix.slots import SlotPool, StoreSlot
from akv.settings import StoreSettings
from akv.telemetry.statistics import StoreStatistics

Direction = Literal["fetch", "publish"]
DIRECTIONS: tuple[Direction, ...] = "fetch", "publish"

_WARN_EVERY = 1.0
_SEARCHING, _FETCHING, _PUBLISHING = 16, 64, 4  # at once
_ASKING = 16  # calls at once that need no slot, in each direction
_MOST_QUEUED = 1024
_UNPROVEN = "the closing of the store"
_T = TypeVar("_T")


class BaseTier:
    """What every entry of a runtime's `stores` has: a name, settings and counts."""

    def __init__(self, settings: StoreSettings, name: str) -> None:
        self.settings, self.name = settings, name
        self.counts = Counter[str]()
        self.leased = Counter[Direction]()  # bytes of the engine's pages
        self.events = EventFeed()
        self.stopped = False

    @property
    def stored_bytes(self) -> int:
        return 0

    def serves(self, direction: Direction) -> bool:
        return not self.stopped

    def reported(self) -> dict[int, list[bytes]]:
        """Return the names of each group's pages that a new watcher should be told of."""
        return {}

    def statistics(self) -> StoreStatistics:
        return StoreStatistics(
            **self.counts,
            stored_bytes=self.stored_bytes,
            leased_bytes=self.leased.total(),
            stopped=self.stopped,
        )


def route(tiers: Iterable[BaseTier], direction: Direction) -> list[BaseTier]:
    """List the tiers that one direction uses."""
    return [tier for tier in tiers if getattr(tier.settings, direction)]


class Tier(BaseTier):
    """One store in a runtime's list, with its slots and its circuit breakers.

    A call never raises. It returns `None` if the store fails, is late or is resting. Only time
    inside the store counts towards the deadline. Waiting for a slot has no deadline, but ends when
    a call fails.

    Args:
        build: Makes another store like `store`.
    """

    def __init__(
        self, store: Store, settings: StoreSettings, name: str, build: Callable[[], Store]
    ) -> None:
        super().__init__(settings, name)
        self.store = store
        self.pages = ReportedPages(lambda kind, *rest: self.events.emit(kind, self.name, *rest))
        self.breakers = {direction: CircuitBreaker() for direction in DIRECTIONS}
        self.slots = {direction: SlotPool() for direction in DIRECTIONS}
        self.slot_count = 0  # in each direction
        self._asking = {each: anyio.Semaphore(_ASKING, fast_acquire=True) for each in DIRECTIONS}
        self.searching = anyio.Semaphore(_SEARCHING, fast_acquire=True)
        self.fetching = anyio.Semaphore(_FETCHING, fast_acquire=True)
        self.publishing = anyio.Semaphore(_PUBLISHING, fast_acquire=True)
        self.reads_cached = False
        self._build = build
        self._keepalive: KeepAlive | None = None
        self._calls: set[asyncio.Task[None]] = set()
        self._in_store: set[asyncio.Task[Any]] = set()  # those that have got as far as the store
        self._background = OrderedDict[Hashable, Callable[[], Awaitable[object]]]()
        self._in_background = False
        self._in_doubt: dict[StoreSlot, str] = {}  # with the proof that each lacks
        self._reopened: asyncio.Event | None = None
        self._closing: asyncio.Task[None] | None = None
        self._warned = -math.inf

    async def start(
        self, slot_bytes: int, directions: Sequence[Direction], device: torch.device = HOST
    ) -> None:
        try:
            count = max(1, self.settings.staging_bytes // (len(directions) * slot_bytes))
            total = len(directions) * count
            memory = await anyio.to_thread.run_sync(HostSlots, total, slot_bytes, device)
            self._memory, self._keepalive = memory, KeepAlive(self.store, memory)
            for number, direction in enumerate(directions):
                free = [memory.address_of(number * count + slot) for slot in range(count)]
                self.slots[direction] = SlotPool(free)
            self.slot_count, self._region = count, Region(memory.address, total * slot_bytes)
            await self._start_store()
        except AkvError:
            raise
        except Exception as error:
            raise ConfigError(f"the store {self.name!r} did not start: {error}") from error

    def again(self) -> "Tier":
        """Return another tier for the same store, with one slot for each direction."""
        return Tier(self._build(), replace(self.settings, staging_bytes=1), self.name, self._build)

    @property
    def capacity(self) -> Callable[[int], int] | None:
        """The store's `Limited.capacity`, if it has a method of that name and not just a field."""
        limited = callable(getattr(type(self.store), "capacity", None))
        return cast(Limited, self.store).capacity if limited else None

    def read_cached(self, name: str, buffer: memoryview) -> bool:
        """See `CachedReads`. Any thread may call this."""
        try:
            return cast(CachedReads, self.store).read_cached(name, buffer)
        except Exception as error:  # its ordinary reads will show whether the store is broken
            if not is_shortage(error):
                self.reads_cached = False
                log("warning", "cached_reads_stopped", store=self.name, cause=repr(error))
            return False

    def serves(self, direction: Direction) -> bool:
        return not self.stopped and self.breakers[direction].healthy

    def trouble(self, direction: Direction) -> Shortfall:
        """Say why a call or a wait has just failed. After a shortage the store still serves."""
        return "shortage" if self.serves(direction) else "store_failed"

    async def reserve_slot(self, direction: Direction) -> bool:
        return self.serves(direction) and await self.slots[direction].reserve()

    def call(
        self,
        direction: Direction,
        work: Callable[[Store], Awaitable[_T]],
        slot: StoreSlot | None = None,
    ) -> "asyncio.Future[_T | None]":
        """Start a call. Cancelling the future leaves the call running, and its slot held."""
        answer: asyncio.Future[_T | None] = asyncio.get_running_loop().create_future()
        if self.serves(direction):
            self.counts["calls"] += 1
            self._spawn(self._run(direction, partial(self._enter, work), answer, slot))
            if slot is not None:
                slot.keep()
        else:
            answer.set_result(None)
        return answer

    async def ask(self, direction: Direction, work: Callable[[Store], Awaitable[_T]]) -> _T | None:
        """Wait for a turn, and then make a call that needs no slot."""
        await (asking := self._asking[direction]).acquire()
        try:
            answer = self.call(direction, work)
        except MemoryError:
            asking.release()
            raise
        answer.add_done_callback(lambda _: asking.release())
        return await asyncio.shield(answer)

    def later(self, key: Hashable, work: Callable[[], Awaitable[object]]) -> None:
        """Queue optional background work. It replaces any waiting work with the same key."""
        self._background.pop(key, None)
        self._background[key] = work
        if len(self._background) > _MOST_QUEUED:
            self._background.popitem(last=False)
        if not self._in_background:
            self._spawn(self._run_background())
            self._in_background = True

    def warn(self, event: str, **fields: object) -> None:
        if (now := time.monotonic()) >= self._warned + _WARN_EVERY:
            self._warned = now
            log("warning", event, store=self.name, **fields)

    def held(self) -> list[Held]:
        now = time.monotonic()
        return [
            Held(slot.ticket, self.name, "slot", self._memory.slot_bytes, missing, now - slot.lent)
            for slot, missing in self._in_doubt.items()
        ]

    def reported(self) -> dict[int, list[bytes]]:
        return self.pages.by_group()

    def report(self, entries: Iterable[StoreEntry]) -> None:
        """Tell those who watch that the store has these entries."""
        if self.events.watchers:
            self.pages.add((entry.name, entry.owner) for entry in entries)

    async def settle(self) -> None:
        """Wait for the running calls, for up to the store's timeout."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=self.settings.timeout)

    async def close(self) -> bool:
        """Close the store, and say whether that worked. If not, its slots are kept for good."""
        if self._keepalive is not None:
            await asyncio.wait([self._stop()], timeout=self.settings.timeout)
        if self._keepalive is not None:
            self._keepalive.keep_for_good()
        return self._keepalive is None

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._calls.add(task := asyncio.create_task(work, context=Context()))
        task.add_done_callback(self._calls.discard)

    async def _run_background(self) -> None:
        try:
            while self._background and self.serves("publish"):
                with suppress(MemoryError):
                    await self._background.popitem(last=False)[1]()
        finally:
            self._background.clear()
            self._in_background = False

    async def _start_store(self) -> None:
        if hasattr(type(self.store), "on_evicted"):
            cast(Evicting, self.store).on_evicted(self.pages.drop)
        await self.store.start([self._region])
        self.reads_cached = getattr(self.store, "reads_cached", False)

    def _stop(self) -> asyncio.Task[None]:
        self.stopped = True
        for slots in self.slots.values():
            slots.turn_away()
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
            assert self._keepalive is not None
            self._keepalive.release()
            self._keepalive = None
            self._in_doubt.clear()

    async def _run(
        self,
        direction: Direction,
        work: Callable[[], Awaitable[Any]],
        answer: asyncio.Future[Any],
        slot: StoreSlot | None,
    ) -> None:
        """Make one call, and let go of its slot only if the call returns or raises `OSError`.

        A timeout answers the caller, and leaves the slot held until the call ends. After any other
        exception, only closing the store frees the slot.
        """
        breaker, timeout, late, result = (
            self.breakers[direction],
            self.settings.timeout,
            False,
            None,
        )
        loop = asyncio.get_running_loop()
        timer: asyncio.Handle

        def check() -> None:
            nonlocal late, timer
            if (
                left := breaker.advanced + timeout - time.monotonic()
            ) > 0:  # it waited behind others
                timer = loop.call_later(left, check)
                return
            late, breaker.overdue = True, breaker.overdue + 1
            self._failed(direction, slot, f"no answer within {timeout:g} s")
            if slot is not None:
                self._in_doubt[slot] = "the end of the store's call"
            _resolve(answer, None)

        timer = loop.call_later(timeout, check)
        breaker.called(answer)
        try:
            result = await work()
            if not late:
                breaker.succeeded(answer, moved=slot is not None)
        except Exception as error:
            cause = error_text(error)
            if is_shortage(error):
                self.counts["errors"] += 1
                self.warn("store_call_failed", direction=direction, cause=cause)
            elif not isinstance(error, OSError):
                log("error", "store_stopped", store=self.name, cause=repr(error))
                self.counts["errors"] += 1
                self._stop()
            elif not late:
                self._failed(direction, slot, cause)
            if slot is not None and not isinstance(error, OSError):
                self._in_doubt[slot] = _UNPROVEN
                self._start_reopening(direction)
                return
        finally:
            timer.cancel()
            breaker.ended(answer)
            breaker.overdue -= late
            _resolve(answer, result)
        if slot is not None:
            self._in_doubt.pop(slot, None)
            slot.let_go()

    def _failed(self, direction: Direction, slot: StoreSlot | None, cause: str) -> None:
        self.counts["errors"] += 1
        self.slots[direction].turn_away()
        if rest := self.breakers[direction].failed(moving=slot is not None):
            fields = {"store": self.name, "direction": direction, "rest": rest}
            log("warning", "store_failed", **fields, cause=cause)

    async def _enter(self, work: Callable[[Store], Awaitable[_T]]) -> _T:
        while self._reopened is not None:
            await self._reopened.wait()
            if self.stopped:
                raise OSError("the store has been closed")
        task = asyncio.current_task()
        assert task is not None
        self._in_store.add(task)
        try:
            return await work(self.store)
        finally:
            self._in_store.remove(task)

    def _start_reopening(self, direction: Direction) -> None:
        """Start to replace the store. This runs as a call, so the usual deadline applies to it."""
        if not self.stopped and self._reopened is None:
            self._reopened = asyncio.Event()
            unheard = asyncio.get_running_loop().create_future()
            self._spawn(self._run(direction, self._reopen, unheard, None))

    async def _reopen(self) -> None:
        """Close the store and build another, to free the slots that a shortage left in doubt."""
        assert self._reopened is not None
        try:
            if self._in_store:
                await asyncio.wait(self._in_store)
            for pause in pauses():
                if self.stopped:
                    return
                try:
                    await self._replace_store()
                    return
                except Exception as error:
                    if not is_shortage(error) and not isinstance(error, OSError):
                        raise
                await asyncio.sleep(pause)
        finally:
            self._reopened.set()
            self._reopened = None

    async def _replace_store(self) -> None:
        fresh = self._build()
        await self.store.close()
        self.store = fresh
        for slot in [slot for slot, missing in self._in_doubt.items() if missing == _UNPROVEN]:
            del self._in_doubt[slot]
            slot.let_go()
        await self._start_store()


def _resolve(answer: asyncio.Future[Any], result: object) -> None:
    if not answer.done():
        answer.set_result(result)
