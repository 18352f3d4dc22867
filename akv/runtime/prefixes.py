"""A runtime's stores: starting and closing them, and admitting lookups, fetches and publishes."""

import asyncio
import hashlib
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass

import anyio
import msgspec

from akv.cache.device import HOST, mark, wait_for
from akv.cache.holds import Hold
from akv.cache.layout import Tables
from akv.cache.pages import Pages
from akv.copy.copier import copier_for
from akv.copy.executor import DaemonExecutor
from akv.errors import AkvError, ClosedError, ConfigError, TransferCancelledError, TransportError
from akv.prefix import tables as checked
from akv.prefix.batches import Batches
from akv.prefix.catalog import Catalog
from akv.prefix.fetch import THREADS, Fetch
from akv.prefix.job import Job, Part, Stock
from akv.prefix.lookup import lookup
from akv.prefix.prompt import Prompt
from akv.prefix.publish import Publish
from akv.prefix.tier import DIRECTIONS, Direction, Tier
from akv.protocol.messages import Failure
from akv.protocol.request import Held
from akv.runtime.configuration import Configuration
from akv.runtime.ledger import Ledger
from akv.runtime.ranks import Roster
from akv.runtime.routes import SLOT_MEMORY
from akv.runtime.transfer import Result, Transfer
from akv.ticket import Ticket

_LAST_COPY = 5.0  # seconds that a halted job's copy gets to end. On a failed device it never does.


@dataclass
class _Ends:
    """Takes a job's two ends to the ledger, and returns its pages' bytes to each tier's limit."""

    ledger: Ledger
    number: int
    ticket: Ticket
    direction: Direction
    tiers: Sequence[Tier]
    size: int

    def end(self, outcome: tuple[int, int] | AkvError) -> None:
        moving = time.monotonic() - self.ledger.entries[self.number].started
        if isinstance(outcome, AkvError):
            self.ledger.conclude(self.number, outcome, moving)
        else:
            tokens, moved = outcome
            self.ledger.conclude(self.number, Result(self.ticket, moved, None, 0, tokens), moving)

    def release(self) -> None:
        for tier in self.tiers:
            tier.lanes[self.direction].leased -= self.size
        self.ledger.release(self.number)


class Prefixes:
    """It shares only the lender and the ledger with the peers' side, so either can fail alone."""

    def __init__(self, config: Configuration, ledger: Ledger) -> None:
        self.tiers, self._ledger = config.tiers, ledger
        self._cache, self._holdings, self._settings = config.cache, config.holdings, config.settings
        named = {tier.name: tier for tier in self.tiers}
        self._routes = {
            direction: [named[name] for name in config.routes.get((direction, SLOT_MEMORY), ())]
            for direction in DIRECTIONS
        }
        self._batches = Batches(
            copier_for(self._cache.device, HOST),
            config.settings.slot_bytes,
            max((holding.entry_bytes for holding in self._holdings), default=0),
            self._cache._layout.buffers[0].address,
        )
        self._threads = [  # a long fetch must leave threads for the others
            DaemonExecutor(count, name)
            for count, name in ((2 * THREADS, "akv-fetch"), (1, "akv-publish"))
        ]
        self._jobs: dict[asyncio.Task[None], Job] = {}
        self._running = Counter[Direction]()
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

    def open(self, roster: Roster, digest: str) -> None:
        """The ranks have met, so the whole engine's entries can be named."""
        self._sources, parts = roster.endpoints, []
        for family, group, slices, size, payloads in self._holdings:
            replicas = [roster.replicas(family, number) for number in slices]
            parts.append(Part(family, group, slices, size, payloads, replicas))
        catalog = Catalog(digest, roster.families)
        self.catalog = msgspec.msgpack.encode(catalog)
        self._stock = Stock(
            catalog,
            parts,
            self._batches,
            self._cache.device.type == "cpu",
            self._threads[0],
            self._threads[1],
            anyio.Semaphore(1),
        )

    async def lookup(self, prompt: Prompt, tokens: int | None) -> int:
        count = self._admit(prompt, tokens)
        return await lookup(self._stock.catalog, self._routes["fetch"], prompt, count)

    def fetch(
        self, prompt: Prompt, pages: Pages, tokens: int | None, have: int, timeout: float | None
    ) -> Transfer:
        count, turn = self._count("fetch", prompt, tokens)
        tables, target = checked.to_fetch(self._cache, pages, count, have, self._stock.catalog.step)
        ticket = self._ticket(prompt, count, have, target)
        ends, tables = self._share("fetch", prompt, ticket, tables)
        job = Fetch(self._stock, ticket, tables, ends, ends.tiers, int(have), target)
        return self._start(job, prompt, tables, ends, turn, timeout)

    def publish(
        self, prompt: Prompt, pages: Pages, tokens: int | None, have: int, history: int | None
    ) -> Transfer:
        count, turn = self._count("publish", prompt, tokens)
        history, step = count if history is None else history, self._stock.catalog.step
        tables = checked.to_publish(self._cache, pages, count, have, history, step)
        ticket = self._ticket(prompt, count, have, count)
        ends, tables = self._share("publish", prompt, ticket, tables)
        job = Publish(self._stock, ticket, tables, ends, ends.tiers, int(have), int(history))
        return self._start(job, prompt, tables, ends, turn, None)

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
            for number, entry in (self._ledger.entries.items() if self._gave_up else ())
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
        if self._ledger.unreleased(stores_only=True):  # the copy may yet touch the cache or a slot
            Hold("a store's copy", None, self).keep()
        clean = await asyncio.gather(*(tier.close() for tier in self.tiers))
        self._unclosed = [
            tier for tier, closed in zip(self.tiers, clean, strict=True) if not closed
        ]
        if self._draining is not None:
            self._draining.cancel()
        for threads in self._threads:
            threads.shutdown(wait=False)

    async def _released(self) -> None:
        with anyio.move_on_after(self._drain_by + _LAST_COPY - time.monotonic()) as scope:
            self._waits.add(scope)
            try:
                for transfer in self._ledger.unreleased(stores_only=True):
                    await transfer.released()
                if self._jobs:
                    await asyncio.wait(self._jobs)
            finally:
                self._waits.remove(scope)
        self._gave_up |= scope.cancelled_caught

    def _halt_all(self) -> None:
        for job in list(self._jobs.values()):
            job.halt()

    def _admit(self, prompt: Prompt, tokens: int | None) -> int:
        if self._draining is not None:
            raise ClosedError("the runtime is draining or has closed, and admits nothing more")
        return checked.count_of(self._cache, prompt, tokens)

    def _count(self, direction: Direction, prompt: Prompt, tokens: int | None) -> tuple[int, int]:
        """Return how many tokens a call is for, and its turn."""
        count = self._admit(prompt, tokens)
        return count, self._ledger.turn(
            direction, Ticket(prompt.key, source=self._sources, tokens=0)
        )

    def _ticket(self, prompt: Prompt, tokens: int, have: int, target: int) -> Ticket:
        """The ranks' results can be compared only if all of this is equal."""
        digest = (
            hashlib.sha256(next(prompt._digests([target]))).hexdigest() if self._sources[1:] else ""
        )
        content = f"from {have} to {target} {digest}"
        return Ticket(prompt.key, source=self._sources, tokens=tokens, content=content)

    def _share(
        self, direction: Direction, prompt: Prompt, ticket: Ticket, tables: Tables
    ) -> tuple[_Ends, Tables]:
        """Choose the tiers that have room for a job. With none, it needs no pages."""
        size, tiers = self._cache._layout.size(tables), []
        limit = self._settings.max_receives if direction == "fetch" else self._settings.max_sends
        for tier in self._routes[direction] if prompt._named else ():
            room = tier.lanes[direction].leased + size <= tier.settings.lease_bytes
            if room and tier.serves(direction) and self._running[direction] < limit:
                tiers.append(tier)
            else:
                tier.counts["dropped" if direction == "publish" else "skipped"] += 1
        ends = _Ends(self._ledger, self._ledger.number_for_store(), ticket, direction, tiers, size)
        return ends, tables if tiers else ()

    def _start(
        self,
        job: Fetch | Publish,
        prompt: Prompt,
        tables: Tables,
        ends: _Ends,
        turn: int,
        timeout: float | None,
    ) -> Transfer:
        def cancel(failure: Failure | None) -> None:
            failure = failure or Failure.of(TransferCancelledError, "it was cancelled")
            job.fail(failure.error(str(ends.ticket)))

        async def run() -> None:
            try:
                with anyio.move_on_after(math.inf if timeout is None else timeout):
                    await wait_for(fired)
                    await job.run(prompt)
            except Exception as error:
                job.fail(TransportError(f"{ends.ticket}: a copy failed: {error!r}"))
            job.halt()

        def over(task: asyncio.Task[None]) -> None:
            del self._jobs[task]
            self._running[ends.direction] -= 1

        fired = mark(self._cache.device) if tables else None
        lease = self._cache._lender.lease(tables, writes=isinstance(job, Fetch))
        lease.give_way = job.give_way if isinstance(job, Publish) else None
        for tier in ends.tiers:
            tier.lanes[ends.direction].leased += ends.size
        transfer = Transfer(ends.ticket, ends.direction, cancel, turn=turn)
        self._ledger.open(ends.number, transfer, lease)
        if ends.tiers:
            job.task = asyncio.create_task(run(), name=f"akv-{ends.direction}", context=Context())
            self._jobs[job.task] = job
            self._running[ends.direction] += 1
            job.task.add_done_callback(over)
        else:
            job.halt()
        return transfer
