"""A runtime's stores, from their start to their close."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextvars import Context
from functools import partial

import anyio
import msgspec
import numpy as np

from akv.cache.device import HOST
from akv.cache.internals import CacheInternals
from akv.cache.keepalive import KeepAlive
from akv.cache.layout import NO_PAGE, Tables
from akv.cache.pages import Pages, destination_tables, page_numbers, page_table, tables_in
from akv.copy.copier import copier_for
from akv.copy.executor import DaemonExecutor
from akv.errors import ClosedError, ConfigError, PageError
from akv.outcomes import Held, Shortfall
from akv.prefix.batches import Batches
from akv.prefix.blank import BlankCheck
from akv.prefix.catalog import EntryFamily
from akv.prefix.events import EventFeed, Watcher
from akv.prefix.fetch import FetchJob
from akv.prefix.job import THREADS, Receive, StoreContext, StoreJob
from akv.prefix.lookup import Lookups
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.peers.receives import PeerReceives
from akv.prefix.peers.remote import PeerLink
from akv.prefix.peers.sources import Candidates, Hint, PeerTier
from akv.prefix.prompt import Prompt
from akv.prefix.publish import PublishJob
from akv.prefix.slices import RankSlices
from akv.prefix.tier import DIRECTIONS, BaseTier, Direction, Tier, route
from akv.prefix.upkeep.admin import OwnTier, StoreAdmin
from akv.settings import Settings
from akv.telemetry.statistics import StoreStatistics
from akv.ticket import Ticket, is_count
from akv.transfers.table import TransferRecord, TransferTable
from akv.transfers.transfer import Transfer
from akv.trust import TrustedPeers

_MISSING = "the end of a local copy"
_LAST_COPY = 5.0  # seconds that a halted job's copy gets to end. On a failed device it never does.


class Stores:
    """Starts and closes a runtime's stores, and admits its lookups, fetches and publishes.

    The stores do not depend on the protocol core, so they serve on if that fails.
    """

    def __init__(
        self,
        tiers: Sequence[BaseTier],
        slices: Sequence[RankSlices],
        settings: Settings,
        transfers: TransferTable,
    ) -> None:
        self.tiers, self._slices, self._settings = tiers, slices, settings
        self._transfers, self._cache = transfers, transfers.cache
        self.shared = [tier for tier in tiers if isinstance(tier, Tier)]
        self.memory = next((tier for tier in tiers if isinstance(tier, MemoryTier)), None)
        self._routes = {direction: route(tiers, direction) for direction in DIRECTIONS}
        self._events = EventFeed([group.name for group in self._cache.layout.groups])
        for tier in tiers:
            tier.events = self._events
        batches = Batches(
            copier_for(self._cache.device, HOST),
            settings.slot_bytes,
            max((each.family.entry_bytes for each in slices), default=0),
            self._cache.layout.buffers[0].address,
        )
        threads: dict[Direction, Executor] = {
            "fetch": DaemonExecutor(2 * THREADS, "akv-fetch"),  # one long fetch cannot take all
            "publish": DaemonExecutor(1, "akv-publish"),
        }
        self._context = StoreContext(transfers, batches, threads, BlankCheck(self._cache))
        self.budget = self._context.budget
        if self.memory is not None:
            self.memory.budget = self.budget
        self._draining: asyncio.Handle | None = None
        self._drain_by = math.inf  # uvloop's handle for a delay of 0 has no `when`
        self._waits: set[anyio.CancelScope] = set()  # for releases
        self._gave_up = False  # on one of those

    async def start(self) -> None:
        if self.memory is not None:
            await self.memory.start()
        for tier in self.shared:
            directions = [each for each in DIRECTIONS if tier in self._routes[each]]
            await tier.start(self._context.batches.slot_bytes, directions, self._cache.device)

    def serve(
        self,
        link: PeerLink,
        trusted: TrustedPeers,
        receive: Receive,
        sources: tuple[str, ...],
        replicas: Callable[[EntryFamily, int], tuple[int, int]],
    ) -> None:
        """Begin to serve. The ranks have met, so the whole engine's entries can be named."""
        context, counts = self._context, self._transfers.counters.lookups
        context.catalog = catalog = link.catalog
        context.slices = [
            own._replace(replicas=[replicas(own.family, number) for number in own.slices])
            for own in self._slices
        ]
        self.catalog, self._sources = msgspec.msgpack.encode(catalog), sources
        self._receive, tiers, alone = receive, self._routes["fetch"], len(sources) == 1
        self._lookups = Lookups(link, trusted, tiers, counts, local=alone)

    def statistics(self) -> dict[str, StoreStatistics]:
        return self._lookups.peers.statistics(self.tiers)

    def admin(self, *, shared: bool = True) -> StoreAdmin:
        """Without `shared`, it looks after the memory tier alone."""
        self._check_admitting()
        tiers: list[OwnTier] = [] if self.memory is None else [self.memory]
        return StoreAdmin([*tiers, *self.shared] if shared else tiers, self._context)

    def watch(self, watcher: Watcher) -> Callable[[], None]:
        """Tell `watcher` what the tiers are known to have, and then of each change."""
        if not callable(watcher):
            raise ConfigError(f"watch takes a function of one akv.StoreEvent, not {watcher!r}")
        self._events.watchers[key := object()] = watcher
        for tier in self.tiers:
            for group, names in tier.reported().items():
                self._events.emit("stored", tier.name, group, names, to=watcher)

        def stop() -> None:
            self._events.watchers.pop(key, None)

        return stop

    async def lookup(self, prompt: Prompt, tokens: int | None, source: Hint) -> int:
        return await self._lookups.lookup(prompt, self._admit(prompt, tokens), source)

    def fetch(
        self,
        prompt: Prompt,
        pages: Pages,
        tokens: int | None,
        have: int,
        timeout: float | None,
        source: Hint,
    ) -> Transfer:
        count, call_number = self._count("fetch", prompt, tokens)
        catalog, have = self._context.catalog, _up_to("have", have, count)
        most = catalog.nameable(prompt, count)
        tables, target = _tables_to_fetch(self._cache, pages, most, have, catalog.step)
        ticket = self._ticket(prompt, count, have, target)
        peers = PeerReceives(self._lookups.peers.of(source), self._receive)
        tiers, refusal = self._to_fetch_from(prompt, peers.sources)
        job = FetchJob(self._context, prompt, ticket, tables, tiers, have, target, peers)
        return job.start(call_number, refusal, timeout)

    def publish(
        self, prompt: Prompt, pages: Pages, tokens: int | None, have: int, history: int | None
    ) -> Transfer:
        count, call_number = self._count("publish", prompt, tokens)
        history, step = count if history is None else history, self._context.catalog.step
        tables = _tables_to_publish(self._cache, pages, count, have, history, step)
        ticket = self._ticket(prompt, count, have, count)
        tiers, refusal = self._to_publish_to(prompt, self._cache.layout.size(tables))
        job = PublishJob(self._context, prompt, ticket, tables, tiers, int(have), int(history))
        return job.start(call_number, refusal, give_way=job.give_way)

    def held(self) -> tuple[Held, ...]:
        """List the pages of stopped jobs or, once a drain has given up, all that are leased."""
        since = {job.record: job.stopped_at for job in self._jobs() if job.stopped_at is not None}
        if self._gave_up:
            since = dict.fromkeys(self._unreleased(), self._drain_by) | since
        for job in self._jobs():
            if job.receiving is not None:  # the core lists these pages, with the peer
                since.pop(job.record, None)
        stores, now = ", ".join(tier.name for tier in self.tiers), time.monotonic()
        pages = (
            Held(record.ticket, stores, "pages", record.leased_bytes, _MISSING, now - start)
            for record, start in since.items()
            if not record.released
        )
        return (*pages, *(held for tier in self.shared for held in tier.held()))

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

    async def peers_done(self) -> None:
        """After `drain`, wait until no fetch may start another receive from a peer."""
        for job in list(self._context.jobs["fetch"]):
            if isinstance(job, FetchJob) and job.uses_peers:
                await job.record.when_ended.wait()

    async def drained(self) -> None:
        await self._released()
        await asyncio.gather(*(tier.settle() for tier in self.shared))

    def fail_receives(self) -> None:
        """Fail the fetches that wait for a receive, which a stopped core never releases."""
        for job in self._jobs():
            if job.receiving is not None and not job.receiving.released:
                job.fail(ClosedError(f"{job.ticket}: the runtime stopped while a peer could write"))

    async def close(self, *, sending: bool) -> list[str]:
        """Close every store, and return the names of those that did not close.

        Args:
            sending: A write to a peer may still read the memory tier.
        """
        await self._released()
        if self._unreleased():  # a copy may yet touch the cache or a slot
            KeepAlive(self).keep_for_good()
        closed = await asyncio.gather(*(tier.close() for tier in self.shared))
        if self.memory is not None:
            await self.memory.close(in_doubt=sending or bool(self._unreleased()))
        if self._draining is not None:
            self._draining.cancel()
        for threads in self._context.threads.values():
            threads.shutdown(wait=False)
        self._transfers.counters.closed = True
        return [tier.name for tier, clean in zip(self.shared, closed, strict=True) if not clean]

    def _jobs(self) -> list[StoreJob]:
        return [job for jobs in self._context.jobs.values() for job in jobs]

    def _unreleased(self) -> list[TransferRecord]:
        return [record for record in self._transfers.unreleased() if record.uses_stores]

    async def _released(self) -> None:
        with anyio.move_on_after(self._drain_by + _LAST_COPY - time.monotonic()) as scope:
            self._waits.add(scope)
            try:
                for record in self._unreleased():
                    await record.when_released.wait()
                if self._context.tasks:
                    await asyncio.wait(self._context.tasks)
            finally:
                self._waits.remove(scope)
        self._gave_up |= scope.cancelled_caught

    def _halt_all(self) -> None:
        for job in self._jobs():
            self._context.budget.soon(partial(job.halt, "drain"))

    def _check_admitting(self) -> None:
        if self._draining is not None:
            raise ClosedError("the runtime is draining or has closed, and admits nothing more")

    def _admit(self, prompt: Prompt, tokens: int | None) -> int:
        self._check_admitting()
        return _token_count(self._cache, prompt, tokens)

    def _count(self, direction: Direction, prompt: Prompt, tokens: int | None) -> tuple[int, int]:
        """Return how many tokens a call is for, and its call number."""
        count = self._admit(prompt, tokens)
        return count, self._transfers.count_call(
            direction, Ticket(prompt.key, source=self._sources, tokens=0)
        )

    def _ticket(self, prompt: Prompt, tokens: int, have: int, target: int) -> Ticket:
        """Name a fetch or a publish. Ranks compare results only if their tickets are equal."""
        named_by = target + self._context.catalog.lookahead
        digest = prompt.fingerprint(named_by) if self._sources[1:] else ""
        content = f"from {have} to {target} {digest}"
        return Ticket(prompt.key, source=self._sources, tokens=tokens, content=content)

    def _to_fetch_from(
        self, prompt: Prompt, peers: Candidates
    ) -> tuple[Sequence[BaseTier], Shortfall | None]:
        """Return the tiers that a fetch may use, or the reason why there are none."""
        own = [tier for tier in self._routes["fetch"] if not isinstance(tier, PeerTier)]
        tiers = [*own, *peers.tiers] if prompt.named else []
        full = len(self._context.jobs["fetch"]) >= self._settings.max_receives
        skipped = [tier for tier in tiers if full or not tier.serves("fetch")]
        for tier in skipped:
            tier.counts["skipped"] += 1
        if tiers and skipped == tiers:
            return [], "overloaded" if full else "store_failed"
        return tiers, None

    def _to_publish_to(self, prompt: Prompt, size: int) -> tuple[Sequence[BaseTier], Shortfall]:
        """Return the tiers that have room for a publish, and why there might be none."""
        full = len(self._context.jobs["publish"]) >= self._settings.max_sends
        refusal: Shortfall = "no_store"
        tiers = []
        for tier in self._routes["publish"] if prompt.named else ():
            # A copy into the memory tier waits for no store, so its leases need no limit.
            limit = math.inf if tier is self.memory else tier.settings.lease_bytes
            room = not full and tier.leased["publish"] + size <= limit
            if room and tier.serves("publish"):
                tiers.append(tier)
            else:
                tier.counts["dropped"] += 1
                refusal = "overloaded" if tier.serves("publish") else "store_failed"
        return tiers, refusal


def _token_count(cache: CacheInternals, prompt: Prompt, tokens: int | None) -> int:
    if not isinstance(prompt, Prompt):
        raise ConfigError(f"expected an akv.Prompt, not a {type(prompt).__name__}")
    count = _up_to("tokens", len(prompt) if tokens is None else tokens, len(prompt))
    if cache.max_tokens is not None and count > cache.max_tokens:
        raise PageError(f"{prompt!r} needs {count} tokens, and max_tokens is {cache.max_tokens}")
    return count


def _tables_to_fetch(
    cache: CacheInternals, pages: Pages, tokens: int, have: int, step: int
) -> tuple[Tables, int]:
    """Return the pages to be written, and how many tokens they reach."""
    layout, tables = cache.layout, {}
    for given, group in zip(tables_in(pages, layout), layout.groups, strict=True):
        tables[group.name] = table = page_numbers(given, group, group.pages_for(tokens))
        tokens = min(tokens, len(table) * (group.page_tokens or tokens))
    if (target := tokens - tokens % step) <= have:
        return (), have
    return destination_tables(tables, layout, cache.leases.spaces, target, have)[0], target


def _tables_to_publish(
    cache: CacheInternals, pages: Pages, tokens: int, have: int, history: int, step: int
) -> Tables:
    """Return the complete pages from `have` on, and the state if `tokens` is a boundary."""
    have, history = _up_to("have", have, tokens), _up_to("history", history, tokens)
    tables = []
    for given, group in zip(tables_in(pages, cache.layout), cache.layout.groups, strict=True):
        if size := group.page_tokens:
            start, stop = have - have % size, tokens - tokens % size
        else:
            start, stop = 0, 0 if tokens % step or have == tokens else tokens
        table = page_table(given, group, history, start, stop)
        table[: group.entries(start, stop).start] = NO_PAGE
        tables.append(table if start < stop else np.empty(0, np.int64))
    return tuple(tables)


def _up_to(name: str, value: int, most: int) -> int:
    if not is_count(value) or value > most:
        raise PageError(f"{name} must be an integer from 0 to {most}, not {value!r}")
    return int(value)
