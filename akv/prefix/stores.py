"""A runtime's stores: starting and closing them, and admitting lookups, fetches and publishes."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass
from functools import partial

import anyio
import msgspec

from akv.cache.device import HOST, StreamMark, mark, wait_for
from akv.cache.keepalive import KeepAlive
from akv.cache.layout import Tables
from akv.cache.pages import Pages
from akv.copy.copier import copier_for
from akv.copy.executor import DaemonExecutor
from akv.errors import AkvError, ClosedError, ConfigError, TransferCancelledError, TransportError
from akv.prefix import tables as checked
from akv.prefix.batches import Batches
from akv.prefix.catalog import Catalog
from akv.prefix.fetch import THREADS, FetchJob
from akv.prefix.job import Part, StoreContext, StoreJob, Success
from akv.prefix.lookup import Lookups
from akv.prefix.loop_budget import LoopBudget
from akv.prefix.prompt import Prompt
from akv.prefix.publish import PublishJob
from akv.prefix.shortfall import Shortfall, is_shortage
from akv.prefix.tier import DIRECTIONS, Direction, Tier
from akv.protocol.messages import Failure
from akv.protocol.request import Held
from akv.runtime.backends import SLOT_MEMORY
from akv.runtime.configuration import Configuration
from akv.runtime.ranks.group import ReplicaRanks
from akv.ticket import Ticket
from akv.transfers.table import TransferTable
from akv.transfers.transfer import Result, Transfer

_LAST_COPY = 5.0  # seconds that a halted job's copy gets to end. On a failed device it never does.


@dataclass
class _Ends:
    """Takes a job's two ends to the table, once it has given back its share of each limit."""

    transfers: TransferTable
    number: int
    ticket: Ticket
    direction: Direction
    tiers: Sequence[Tier]
    size: int
    jobs: dict[int, StoreJob]  # those of its direction that lack an end
    timer: asyncio.Handle | None = None
    lacking: int = 2

    def end(self, outcome: Success | AkvError, moved: int) -> None:
        self._reached()
        moving = time.monotonic() - self.transfers.entries[self.number].started
        if isinstance(outcome, AkvError):
            self.transfers.conclude(self.number, outcome, moving)
        else:
            self.transfers.conclude(
                self.number, Result(self.ticket, moved, None, 0, *outcome), moving
            )

    def release(self) -> None:
        self._reached()
        for tier in self.tiers:
            tier.queues[self.direction].leased -= self.size
        self.transfers.release(self.number)

    def _reached(self) -> None:
        self.lacking -= 1
        if self.timer is not None:
            self.timer.cancel()
        if not self.lacking:
            self.jobs.pop(self.number, None)


class Stores:
    """The stores do not depend on the protocol core, so they serve on if that fails."""

    def __init__(self, config: Configuration, transfers: TransferTable) -> None:
        self.tiers, self._transfers = config.tiers, transfers
        self._cache, self._slices, self._settings = config.cache, config.slices, config.settings
        named = {tier.name: tier for tier in self.tiers}
        self._routes = {
            direction: [named[name] for name in config.routes.get((direction, SLOT_MEMORY), ())]
            for direction in DIRECTIONS
        }
        self._batches = Batches(
            copier_for(self._cache.device, HOST),
            config.settings.slot_bytes,
            max((holding.entry_bytes for holding in self._slices), default=0),
            self._cache.layout.buffers[0].address,
        )
        self._threads = [  # a long fetch must leave threads for the others
            DaemonExecutor(count, name)
            for count, name in ((2 * THREADS, "akv-fetch"), (1, "akv-publish"))
        ]
        self._budget = LoopBudget()
        self._jobs: dict[Direction, dict[int, StoreJob]] = {
            direction: {} for direction in DIRECTIONS
        }
        self._tasks: set[asyncio.Task[None]] = set()
        self._draining: asyncio.Handle | None = None
        self._drain_by = math.inf  # uvloop's handle for a delay of 0 has no `when`
        self._unclosed: list[Tier] = []
        self._waits: set[anyio.CancelScope] = set()  # for releases
        self._gave_up = False  # on one of those

    async def start(self) -> None:
        for tier in self.tiers:
            try:
                directions = [d for d in DIRECTIONS if tier in self._routes[d]]
                await tier.start(self._batches.slot_bytes, directions, self._cache.device)
            except AkvError:
                raise
            except Exception as error:
                raise ConfigError(f"the store {tier.name!r} did not start: {error}") from error

    def open(self, replica_ranks: ReplicaRanks, digest: str) -> None:
        """The ranks have met, so the whole engine's entries can be named."""
        self._sources, parts = replica_ranks.endpoints, []
        for family, group, slices, size, payloads in self._slices:
            replicas = [replica_ranks.replicas(family, number) for number in slices]
            parts.append(Part(family, group, slices, size, payloads, replicas))
        catalog = Catalog(digest, replica_ranks.families)
        self.catalog = msgspec.msgpack.encode(catalog)
        self._context = StoreContext(
            catalog,
            parts,
            self._batches,
            self._cache.device.type == "cpu",
            self._threads[0],
            self._threads[1],
            self._budget,
        )
        counts = self._transfers._counters.lookups
        self._lookups = Lookups(catalog, self._routes["fetch"], self._budget, counts)

    async def lookup(self, prompt: Prompt, tokens: int | None) -> int:
        return await self._lookups.lookup(prompt, self._admit(prompt, tokens))

    def fetch(
        self, prompt: Prompt, pages: Pages, tokens: int | None, have: int, timeout: float | None
    ) -> Transfer:
        count, turn = self._count("fetch", prompt, tokens)
        tables, target = checked.to_fetch(
            self._cache, pages, count, have, self._context.catalog.step
        )
        ticket = self._ticket(prompt, count, have, target)
        tiers, refusal = self._to_fetch_from(prompt)
        ends = self._ends("fetch", ticket, tiers, tables)
        job = FetchJob(self._context, prompt, ticket, tables, ends, tiers, int(have), target)
        return self._start(job, tables, ends, turn, timeout, refusal)

    def publish(
        self, prompt: Prompt, pages: Pages, tokens: int | None, have: int, history: int | None
    ) -> Transfer:
        count, turn = self._count("publish", prompt, tokens)
        history, step = count if history is None else history, self._context.catalog.step
        tables = checked.to_publish(self._cache, pages, count, have, history, step)
        ticket = self._ticket(prompt, count, have, count)
        tiers, refusal = self._to_publish_to(prompt, self._cache.layout.size(tables))
        ends = self._ends("publish", ticket, tiers, tables)
        job = PublishJob(
            self._context, prompt, ticket, tables, ends, tiers, int(have), int(history)
        )
        return self._start(job, tables, ends, turn, None, refusal)

    def held(self) -> tuple[Held, ...]:
        now, stores = time.monotonic(), ", ".join(tier.name for tier in self.tiers)
        pages = (
            Held(
                entry.transfer.ticket,
                stores,
                "pages",
                entry.size,
                "the end of a local copy",
                now - self._drain_by,
            )
            for number, entry in (self._transfers.entries.items() if self._gave_up else ())
            if number < 0 and not entry.transfer.is_released()
        )
        return (*pages, *(held for tier in self.tiers for held in tier.held()))

    @property
    def unclosed(self) -> list[str]:
        """The stores that were told to close, and have not."""
        return [tier.name for tier in self._unclosed]

    def drain(self, timeout: float) -> None:
        """Admit nothing more, and cut short what is not done after `timeout`."""
        loop = asyncio.get_running_loop()
        if (due := time.monotonic() + timeout) < self._drain_by or self._draining is None:
            if self._draining is not None:
                self._draining.cancel()
            self._drain_by = due
            for scope in self._waits:
                scope.deadline = loop.time() + timeout + _LAST_COPY
            self._draining = loop.call_later(timeout, self._halt_all, context=Context())

    async def drained(self) -> None:
        await self._released()
        await asyncio.gather(*(tier.settle() for tier in self.tiers))

    async def close(self) -> None:
        await self._released()
        if self._transfers.unreleased(
            stores_only=True
        ):  # the copy may yet touch the cache or a slot
            KeepAlive("a store's copy", None, self).keep()
        clean = await asyncio.gather(*(tier.close() for tier in self.tiers))
        self._unclosed = [
            tier for tier, closed in zip(self.tiers, clean, strict=True) if not closed
        ]
        if self._draining is not None:
            self._draining.cancel()
        for threads in self._threads:
            threads.shutdown(wait=False)
        self._transfers._counters.closed = True

    async def _released(self) -> None:
        with anyio.move_on_after(self._drain_by + _LAST_COPY - time.monotonic()) as scope:
            self._waits.add(scope)
            try:
                for transfer in self._transfers.unreleased(stores_only=True):
                    await transfer.released()
                if self._tasks:
                    await asyncio.wait(self._tasks)
            finally:
                self._waits.remove(scope)
        self._gave_up |= scope.cancelled_caught

    def _halt_all(self) -> None:
        jobs = [job for jobs in self._jobs.values() for job in jobs.values()]
        for job in jobs:
            self._budget.soon(partial(job.halt, "drain"))

    def _admit(self, prompt: Prompt, tokens: int | None) -> int:
        if self._draining is not None:
            raise ClosedError("the runtime is draining or has closed, and admits nothing more")
        return checked.count_of(self._cache, prompt, tokens)

    def _count(self, direction: Direction, prompt: Prompt, tokens: int | None) -> tuple[int, int]:
        """Return how many tokens a call is for, and its turn."""
        count = self._admit(prompt, tokens)
        return count, self._transfers.turn(
            direction, Ticket(prompt.key, source=self._sources, tokens=0)
        )

    def _ticket(self, prompt: Prompt, tokens: int, have: int, target: int) -> Ticket:
        """The ranks' results can be compared only if all of this is equal."""
        digest = prompt._fingerprint(target) if self._sources[1:] else ""
        content = f"from {have} to {target} {digest}"
        return Ticket(prompt.key, source=self._sources, tokens=tokens, content=content)

    def _to_fetch_from(self, prompt: Prompt) -> tuple[Sequence[Tier], Shortfall | None]:
        """Return a fetch's tiers, or why it has none. Its request holds its pages in any case."""
        tiers = self._routes["fetch"] if prompt._named else []
        full = len(self._jobs["fetch"]) >= self._settings.max_receives
        skipped = [tier for tier in tiers if full or not tier.serves("fetch")]
        for tier in skipped:
            tier.counts["skipped"] += 1
        if tiers and skipped == tiers:
            return [], "overloaded" if full else "store_failed"
        return tiers, None

    def _to_publish_to(self, prompt: Prompt, size: int) -> tuple[Sequence[Tier], Shortfall]:
        """Return the tiers that have room for a publish, and why there might be none."""
        full = len(self._jobs["publish"]) >= self._settings.max_sends
        refusal: Shortfall = "no_store"
        tiers = []
        for tier in self._routes["publish"] if prompt._named else ():
            room = not full and tier.queues["publish"].leased + size <= tier.settings.lease_bytes
            if room and tier.serves("publish"):
                tiers.append(tier)
            else:
                tier.counts["dropped"] += 1
                refusal = "overloaded" if tier.serves("publish") else "store_failed"
        return tiers, refusal

    def _ends(
        self, direction: Direction, ticket: Ticket, tiers: Sequence[Tier], tables: Tables
    ) -> _Ends:
        number, size = self._transfers.number_for_store(), self._cache.layout.size(tables)
        return _Ends(self._transfers, number, ticket, direction, tiers, size, self._jobs[direction])

    def _start(
        self,
        job: FetchJob | PublishJob,
        tables: Tables,
        ends: _Ends,
        turn: int,
        timeout: float | None,
        refusal: Shortfall | None,
    ) -> Transfer:
        """A job with no tier needs no pages, and ends at once with `refusal`."""

        def cancel(failure: Failure | None) -> None:
            failure = failure or Failure.of(TransferCancelledError, "it was cancelled")
            job.fail(failure.error(str(ends.ticket)))

        tables = tables if ends.tiers else ()
        fired = mark(self._cache.device) if tables else None
        transfer = Transfer(ends.ticket, ends.direction, cancel, turn=turn)
        give_way = job.give_way if isinstance(job, PublishJob) else None
        lease = self._cache.leases.lease(tables, writes=job.writes, give_way=give_way)
        for tier in ends.tiers:
            tier.queues[ends.direction].leased += ends.size
        self._transfers.open(ends.number, transfer, lease)
        if not ends.tiers:
            job.halt(refusal)
            return transfer
        ends.jobs[ends.number] = job
        self._budget.soon(partial(self._spawn, job, ends, fired))
        if timeout is not None and not job.halted:
            loop, halt = asyncio.get_running_loop(), partial(job.halt, "timeout")
            ends.timer = loop.call_later(timeout, self._budget.soon, halt, context=Context())
        return transfer

    def _spawn(self, job: FetchJob | PublishJob, ends: _Ends, fired: StreamMark | None) -> None:
        async def run() -> None:
            try:
                await wait_for(fired)
                await job.run()
            except Exception as error:
                if not is_shortage(error):
                    job.fail(TransportError(f"{ends.ticket}: a copy failed: {error!r}"))
                job.halt("shortage")
            else:
                job.halt()

        if not job.halted:
            try:
                task = asyncio.create_task(run(), name=f"akv-{ends.direction}", context=Context())
            except MemoryError:
                job.halt("shortage")
            else:
                job.task = task
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
