"""What a fetch and a publish share: their entries, their copies, and their two ends."""

import asyncio
import heapq
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Protocol, TypeVar

import anyio

from akv.cache.layout import NO_PAGE, Tables
from akv.errors import AkvError
from akv.prefix.batches import Batches, Entry
from akv.prefix.catalog import Catalog, Family, Names
from akv.prefix.payloads import Payload
from akv.prefix.tier import Slot
from akv.ticket import Ticket

_T = TypeVar("_T")


@dataclass(frozen=True)
class Part:
    """A holding, ready to be copied."""

    family: Family
    group: int
    slices: range
    entry_bytes: int
    payloads: list[Payload]
    replicas: list[tuple[int, int]]  # for each slice, this rank's place among how many that have it


@dataclass(frozen=True)
class Stock:
    """What one runtime has to fetch and publish with."""

    catalog: Catalog
    parts: Sequence[Part]
    batches: Batches
    on_host: bool  # whether the cache is, so that a short copy waits for nothing
    scattering: Executor
    gathering: Executor
    naming: anyio.Semaphore  # a burst of publishes must not take the loop from peers


class Ends(Protocol):
    """Each is called once, in either order."""

    def end(self, outcome: tuple[int, int] | AkvError) -> None:
        """A success has its tokens and its bytes."""

    def release(self) -> None: ...


class Job:
    """Only its copies touch the pages. They are released once it makes no more and none runs."""

    writes = False

    def __init__(self, stock: Stock, ticket: Ticket, tables: Tables, ends: Ends) -> None:
        self.moved = 0
        self.task: asyncio.Task[None] | None = None
        self._stock, self._ticket, self._tables, self._ends = stock, ticket, tables, ends
        self._copies = 0
        self._copying = True
        self._ended = self._released = False
        self._success: int | None = None  # it waits for the release

    def fail(self, error: AkvError) -> None:
        self._end(error)
        self.halt()

    def halt(self) -> None:
        """Stop now, and succeed with what is done."""
        if self.task is not None and self.task is not asyncio.current_task():
            self.task.cancel()
        if self._success is None:
            self._success = self._tokens()
        self._stop_copying()

    def _tokens(self) -> int:
        raise NotImplementedError

    def _stop_copying(self) -> None:
        self._copying = False
        self._review()

    async def _copy(self, threads: Executor, slot: Slot, work: Callable[[], _T]) -> _T:
        return await asyncio.shield(self._start_copy(threads, slot, work))

    def _start_copy(
        self, threads: Executor, slot: Slot, work: Callable[[], _T]
    ) -> asyncio.Future[_T]:
        """A thread cannot be stopped, so the answer must never be cancelled."""
        if not self._copying:
            raise asyncio.CancelledError  # its task has been cancelled, and has not heard yet

        def over(_: object) -> None:
            let_go()
            self._copies -= 1
            self._review()

        copy = asyncio.get_running_loop().run_in_executor(threads, work)
        let_go, self._copies = slot.keep(), self._copies + 1
        copy.add_done_callback(over)
        return copy

    def _review(self) -> None:
        if self._copying or self._copies:
            return
        if self._success is not None and self.writes:
            self._end((self._success, self.moved))
        if not self._released:
            self._released = True
            self._ends.release()
        if self._success is not None:
            self._end((self._success, self.moved))

    def _end(self, outcome: tuple[int, int] | AkvError) -> None:
        if not self._ended:
            self._ended = True
            self._ends.end(outcome)

    def _entries(
        self, names: Names, stops: Callable[[Family], list[range]], *, share: bool
    ) -> Iterator[Entry]:
        """In the order of their tokens. With `share`, replicas take pages in turn."""
        parts = self._stock.parts
        each = (zip(chain(*stops(part.family)), repeat(n)) for n, part in enumerate(parts))
        for stop, number in heapq.merge(*each):
            part = parts[number]
            size = part.family.page_tokens
            position = stop // size - 1 if size else 0
            start, table = position * size if size else stop - 1, self._tables[part.group]
            page = table[position] if len(table) else NO_PAGE  # then only its name is wanted
            for name, payload, (place, count) in zip(
                names.of_page(part.family, stop, part.slices),
                part.payloads,
                part.replicas,
                strict=True,
            ):
                if not share or position % count == place:
                    yield Entry(name, start, int(page), part.entry_bytes, payload)
