"""What a fetch and a publish share: their entries, their copies, and their two ends."""

import asyncio
import heapq
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from typing import NamedTuple, Protocol, TypeVar

from akv.backends import Store
from akv.cache.layout import NO_PAGE, Tables
from akv.errors import AkvError
from akv.prefix.batches import Batches, StoreEntry
from akv.prefix.catalog import Catalog, EntryFamily, EntryNames
from akv.prefix.loop_budget import LoopBudget
from akv.prefix.payloads import Payload
from akv.prefix.prompt import Prompt
from akv.prefix.shortfall import Shortfall
from akv.prefix.tier import StoreSlot, Tier
from akv.ticket import Ticket

ENTRIES_AT_ONCE = 256
"""Naming this many is one piece of work for the loop."""

_TOUCHED_AT_ONCE = 4096
_T = TypeVar("_T")

Stops = tuple[tuple[range, ...], ...]
"""Some pages of each part, by their stops, in rising order."""


@dataclass(frozen=True)
class Part:
    """A holding, ready to be copied."""

    family: EntryFamily
    group: int
    slices: range
    entry_bytes: int
    payloads: list[Payload]
    replicas: list[tuple[int, int]]  # for each slice, this rank's place among how many that have it


@dataclass(frozen=True)
class StoreContext:
    """What one runtime has to fetch and publish with."""

    catalog: Catalog
    parts: Sequence[Part]
    batches: Batches
    on_host: bool  # whether the cache is, so that a short copy waits for nothing
    scattering: Executor
    gathering: Executor
    budget: LoopBudget


class Success(NamedTuple):
    tokens: int
    shortfall: Shortfall | None


class Ends(Protocol):
    """Each is called once. Only a publish is released before its outcome."""

    def end(self, outcome: Success | AkvError, moved: int) -> None: ...

    def release(self) -> None: ...


class StoreJob:
    """Only its copies touch the pages. They are released once it makes no more and none runs."""

    writes = False

    def __init__(
        self, context: StoreContext, prompt: Prompt, ticket: Ticket, tables: Tables, ends: Ends
    ) -> None:
        self.moved = 0
        self.task: asyncio.Task[None] | None = None
        self._context, self._prompt, self._ticket = context, prompt, ticket
        self._tables, self._ends = tables, ends
        self._copies = 0
        self._copying = True
        self._ended = self._released = False
        self._success: Success | None = None  # it waits for the copies

    @property
    def halted(self) -> bool:
        return self._success is not None

    def fail(self, error: AkvError) -> None:
        self._success = self._success or self._done(None)
        self._end(error)
        self.halt()

    def halt(self, cause: Shortfall | None = None) -> None:
        """Stop now, and succeed with what is done."""
        self._success = self._success or self._done(cause)
        self._stop_copying()
        if self.task is not None and self.task is not asyncio.current_task():
            self._context.budget.soon(self.task.cancel)
        self.task = None

    def _done(self, cause: Shortfall | None) -> Success:
        """Say what is done. `cause` explains the rest, unless something else already does."""
        raise NotImplementedError

    def _stop_copying(self) -> None:
        self._copying = False
        self._review()

    async def _copy(self, threads: Executor, slot: StoreSlot, work: Callable[[], _T]) -> _T:
        return await asyncio.shield(self._start_copy(threads, slot, work))

    def _start_copy(
        self, threads: Executor, slot: StoreSlot, work: Callable[[], _T]
    ) -> asyncio.Future[_T]:
        """A thread cannot be stopped, so the answer must never be cancelled."""
        if not self._copying:
            raise asyncio.CancelledError  # it has been halted, and its task has not heard yet

        def over(copy: asyncio.Future[_T]) -> None:
            copy.exception()  # a job that has been halted no longer cares
            slot.let_go()
            self._copies -= 1
            self._review()

        copy = asyncio.get_running_loop().run_in_executor(threads, work)
        slot.keep()
        self._copies += 1
        copy.add_done_callback(over)
        return copy

    def _review(self) -> None:
        if self._copying or self._copies:
            return
        if self._success is not None and self.writes:
            self._end(self._success)
        if not self._released:
            self._released = True
            self._ends.release()
        if self._success is not None:
            self._end(self._success)

    def _end(self, outcome: Success | AkvError) -> None:
        if not self._ended:
            self._ended = True
            self._ends.end(outcome, self.moved)

    async def _names(self, start: int, tokens: int) -> EntryNames:
        return await EntryNames.of(
            self._context.catalog, self._prompt, start, tokens, self._context.budget
        )

    def _stops(self, of: Callable[[EntryFamily], list[range]]) -> Stops:
        return tuple(tuple(of(part.family)) for part in self._context.parts)

    def _touch_later(self, tier: Tier, stops: Stops) -> None:
        if tier.settings.publish and any(stops):
            last = max(each[-1] for each in chain(*stops))
            key = self._prompt._fingerprint(last), stops, self.writes
            tier.later(key, partial(self._touch, tier, stops))

    async def _touch(self, tier: Tier, stops: Stops) -> None:
        """A prefix is no use without its head, so that is what a store should evict last."""
        ranges = list(chain(*stops))
        names = await self._names(min(r[0] for r in ranges) - 1, max(r[-1] for r in ranges))
        entries, some = self._entries(names, stops, backwards=True), list[str]()
        while tier.serves("publish"):
            await self._context.budget.turn()
            some += (more := [entry.name for entry in islice(entries, ENTRIES_AT_ONCE)])
            last = len(more) < ENTRIES_AT_ONCE
            if some and (last or len(some) >= _TOUCHED_AT_ONCE):
                await tier.ask("publish", partial(_touch, some))
                some = []
            if last:
                return

    def _entries(
        self, names: EntryNames, stops: Stops, *, backwards: bool = False
    ) -> Iterator[StoreEntry]:
        """In the order of their tokens. In a publish, replicas take pages in turn."""
        parts, way = self._context.parts, -1 if backwards else 1
        each = (
            zip(chain(*(some[::way] for some in ranges[::way])), repeat(number))
            for number, ranges in enumerate(stops)
        )
        for stop, number in heapq.merge(*each, reverse=backwards):
            part = parts[number]
            size = part.family.page_tokens
            position = stop // size - 1 if size else 0
            start, table = position * size if size else stop - 1, self._tables[part.group]
            page = table[position] if len(table) else NO_PAGE  # then only its name is wanted
            named = names.of_page(part.family, stop, part.slices)
            for name, payload, (place, count) in zip(
                named[::way], part.payloads[::way], part.replicas[::way], strict=True
            ):
                if self.writes or position % count == place:
                    yield StoreEntry(name, start, int(page), part.entry_bytes, payload)


async def _touch(names: list[str], store: Store) -> None:
    await store.touch(names)
