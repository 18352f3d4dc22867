"""The life that a fetch and a publish share: leasing pages, copying them, and releasing them."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Protocol, TypeVar

from akv.cache.device import StreamMark, mark, wait_for
from akv.cache.layout import Tables
from akv.cache.loops import complete
from akv.errors import AkvError, TransferCancelledError, TransportError
from akv.outcomes import Result, Shortfall
from akv.prefix.batches import Batches
from akv.prefix.blank import BlankCheck
from akv.prefix.catalog import Catalog
from akv.prefix.listing import EntryLister
from akv.prefix.pacing import LoopBudget
from akv.prefix.prompt import Prompt
from akv.prefix.shortages import is_shortage
from akv.prefix.slices import RankSlices
from akv.prefix.tier import DIRECTIONS, BaseTier, Direction
from akv.protocol.messages import Failure
from akv.protocol.request import Accessors
from akv.ticket import Ticket
from akv.transfers.table import TransferRecord, TransferTable
from akv.transfers.transfer import Transfer

_CANCELLED = Failure.of(TransferCancelledError, "it was cancelled")
_T = TypeVar("_T")

THREADS = 2
"""A fetch uses two threads. One prepares a copy with the GIL, while the other copies."""


class Shared(Protocol):
    """Memory that a copy uses beside the pages: a store's slot, or pages of the memory tier."""

    def keep(self) -> None: ...

    def let_go(self) -> None: ...


Receive = Callable[["StoreJob", Ticket, int, float], TransferRecord]
"""Starts a receive into a job's pages, given its ticket, its `have` and its timeout."""


@dataclass
class StoreContext:
    """What all the fetches and publishes of one runtime share.

    Attributes:
        threads: They run the copies of each direction.
        jobs: Those of each direction that still lack an outcome or a release.
        removals: How many calls are removing entries now.
    """

    transfers: TransferTable
    batches: Batches
    threads: dict[Direction, Executor]
    is_blank: BlankCheck
    catalog: Catalog = field(init=False)  # these two are known once the ranks have met
    slices: Sequence[RankSlices] = ()
    removals: int = 0
    budget: LoopBudget = field(default_factory=LoopBudget)
    tasks: set[asyncio.Task[None]] = field(default_factory=set)
    jobs: dict[Direction, dict["StoreJob", None]] = field(
        default_factory=lambda: {direction: {} for direction in DIRECTIONS}
    )


class StoreJob:
    """One fetch or one publish. Only its own copies, and its receives from peers, touch the pages.

    So its pages are released once it will start no more of those, no copy is running and the core
    has released each receive, whatever a store is doing. A subclass supplies `_run` and
    `_achieved`.

    Attributes:
        moved: The bytes of cache that it has moved so far.
        promotes: It may copy entries to faster tiers. During a removal, that could put one back.
        deadline: When its own timeout passes, on the monotonic clock.
        receiving: Its receive from a peer, until the core has released that.
    """

    direction: ClassVar[Direction]

    def __init__(
        self,
        context: StoreContext,
        prompt: Prompt,
        ticket: Ticket,
        tables: Tables,
        tiers: Sequence[BaseTier],
        have: int,
    ) -> None:
        self.context, self.ticket, self._tiers, self.have = context, ticket, tiers, have
        self.tables = tables if tiers else ()
        self._size = context.transfers.cache.layout.size(self.tables)
        self.lister = EntryLister(
            *(context.catalog, context.slices, context.budget, prompt, tables),
            every_page=self.direction == "fetch",
        )
        self._copies: Accessors[object] = Accessors()
        self.moved, self.promotes, self.deadline = 0, not context.removals, math.inf
        self.receiving: TransferRecord | None = None
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.Handle | None = None
        self._result: tuple[int, Shortfall | None] | None = None  # fixed when the job is halted
        self._ended = False
        self.stopped_at: float | None = None  # since then, it has started no more copies

    def start(
        self,
        call_number: int,
        refusal: Shortfall | None,
        timeout: float | None = None,
        give_way: Callable[[], None] | None = None,
    ) -> Transfer:
        """Lease the pages and begin. With no tier it leases none, and ends with `refusal`."""
        context, transfers = self.context, self.context.transfers
        marked = mark(transfers.cache.device) if self.tables else None
        with transfers.leasing(self.direction, self.tables, give_way) as lease:
            number = next(transfers.store_numbers)
        self.record = record = transfers.add(
            number, self.direction, self.ticket, lease, call_number
        )
        record.cancel = self._cancel
        if not self._tiers:
            self.halt(refusal)
            return Transfer(record)
        for tier in self._tiers:
            tier.leased[self.direction] += self._size
        context.jobs[self.direction][self] = None
        context.budget.soon(partial(self._spawn, marked))
        if timeout is not None and self._result is None:
            self.deadline = time.monotonic() + timeout
            loop, halt = asyncio.get_running_loop(), partial(self.halt, "timeout")
            self._timer = loop.call_later(timeout, context.budget.soon, halt, context=Context())
        return Transfer(record)

    def halt(self, cause: Shortfall | None = None) -> None:
        """Stop now, and succeed with what has been done once the running copies have ended."""
        self._result = self._result or self._achieved(cause)
        self._stop_copying()
        if self._copies.released:
            self._succeed()
        if self._task is not None and self._task is not asyncio.current_task():
            self.context.budget.soon(self._task.cancel)
        self._task = None

    @property
    def copying(self) -> bool:
        """Whether it may still touch its pages. Any thread may ask."""
        return self._copies.open

    @contextmanager
    def accessing(self) -> Iterator[Callable[[TransferRecord], None]]:
        """Keep the pages for a receive that the body starts. Then call what this yields with it."""
        if not self._copies.open:
            raise asyncio.CancelledError

        def released() -> None:
            self.receiving = None
            if self._copies.drop(released):
                self._release()

        def follow(record: TransferRecord) -> None:
            self.receiving = record
            record.release_callbacks.append(released)

        self._copies.add(released)
        try:
            yield follow
        except Exception:
            released()  # no peer has been told of these pages
            raise

    async def _run(self) -> None:
        raise NotImplementedError

    def _achieved(self, cause: Shortfall | None) -> tuple[int, Shortfall | None]:
        """Return how many tokens are done, and why not more. `cause` is why it was halted."""
        raise NotImplementedError

    def _spawn(self, marked: StreamMark | None) -> None:
        async def run() -> None:
            try:
                await wait_for(marked)
                await self._run()
            except Exception as error:
                if not is_shortage(error):
                    self.fail(TransportError(f"{self.ticket}: a copy failed: {error!r}"))
                self.halt("shortage")
            else:
                self.halt()

        if self._result is None:
            try:
                task = asyncio.create_task(run(), name=f"akv-{self.direction}", context=Context())
            except MemoryError:
                self.halt("shortage")
            else:
                self._task = task
                self.context.tasks.add(task)
                task.add_done_callback(self.context.tasks.discard)

    async def copy(self, slot: Shared | None, work: Callable[[], _T]) -> _T:
        return await asyncio.shield(self.start_copy(slot, work))

    def start_copy(self, slot: Shared | None, work: Callable[[], _T]) -> asyncio.Future[_T]:
        """Run `work` on a thread. Never cancel the future, because the thread would not stop."""
        if not self._copies.open:
            raise asyncio.CancelledError  # the job has been halted, and its task has not heard yet

        def ended(copy: asyncio.Future[_T]) -> None:
            if not copy.cancelled():
                copy.exception()  # this marks it as seen, since a halted job no longer awaits it
            if slot is not None:
                slot.let_go()
            if self._copies.drop(work):
                self._release()

        copy = asyncio.wrap_future(outcome := Future[_T]())
        copy.add_done_callback(ended)
        self._copies.add(work)
        if slot is not None:
            slot.keep()
        try:
            self.context.threads[self.direction].submit(partial(complete, outcome, work))
        except BaseException:
            outcome.cancel()  # this succeeds only if no thread has begun it, and then none will
            raise
        return copy

    def _stop_copying(self) -> None:
        if self._copies.open:
            self.stopped_at = time.monotonic()
            if self._copies.close():
                self._release()
            elif self.receiving is not None and self.receiving.cancel is not None:
                self.receiving.cancel(None)

    def _release(self) -> None:
        """No copy is running, and none will start. A publish may still be writing its slots."""
        if self.direction == "fetch":
            self._succeed()  # the record shows this together with the release
        for tier in self._tiers:
            tier.leased[self.direction] -= self._size
        self._leave_if_over()
        self.record.release()
        self._succeed()  # a publish's outcome comes after its release

    def _cancel(self, failure: Failure | None) -> None:
        self.fail((failure or _CANCELLED).error(str(self.ticket)))

    def fail(self, error: AkvError) -> None:
        self._result = self._result or self._achieved(None)
        self._end(error)
        self.halt()

    def _succeed(self) -> None:
        if self._result is not None:
            self._end(Result(self.ticket, self.moved, None, 0, *self._result))

    def _end(self, outcome: Result | AkvError) -> None:
        if not self._ended:
            self._ended = True
            self._leave_if_over()
            self.record.end(outcome, self.record.observer.seconds)

    def _leave_if_over(self) -> None:
        """Give back the job's place under the limits, before its caller can see that it is over."""
        if self._timer is not None:
            self._timer.cancel()
        if self._ended and self._copies.released:
            self.context.jobs[self.direction].pop(self, None)
