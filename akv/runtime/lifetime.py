"""A runtime's life on the host's loop: starting, serving, draining and closing."""

import asyncio
import contextvars
from collections.abc import Coroutine
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from akv.cache.scope import digest_of, meaning_of
from akv.errors import ClosedError, MemoryHeldError
from akv.log import log
from akv.outcomes import Held, held_fields
from akv.prefix.catalog import Catalog
from akv.prefix.peers.remote import PeerLink
from akv.prefix.stores import Stores
from akv.runtime.configuration import Configuration, check_reaches_own
from akv.runtime.control.queries import QueryClient
from akv.runtime.control.sockets import ControlSockets, RequestHandler
from akv.runtime.peers.memory_service import Answerer, MemoryService
from akv.runtime.peers.service import PeerService
from akv.runtime.ranks.group import Ranks
from akv.runtime.ranks.startup import RankInfo, ReplicaRanks, start_together
from akv.ticket import Endpoint
from akv.transfers.table import TransferTable


class Lifetime:
    """Runs a runtime's two halves, the peers and the stores, under one task that it owns.

    A task group in the caller's task would be cancelled along with the caller, just when fences
    have to be sent and answered. If the peers' half fails, the stores serve on until `close`.

    Attributes:
        error: Why it failed to start, stopped serving peers, or did not close.
        clean: It has closed, and every backend has shut down and returned all that it was lent.
    """

    def __init__(
        self, config: Configuration, ranks: Ranks | None, on_operator: RequestHandler
    ) -> None:
        self.config, self._ranks = config, ranks
        self.transfers = TransferTable(config.cache, alone=ranks is None)
        self._sockets = ControlSockets(config.settings, config.keys, on_operator)
        self.peers = PeerService(config, self.transfers, self._sockets)
        self._memory: MemoryService | None = None
        self._queries: QueryClient | None = None
        self.stores = Stores(config.tiers, config.slices, config.settings, self.transfers)
        self.clean = False
        self.error: BaseException | None = None
        self._waiting_for_ranks = anyio.CancelScope()
        self._started, self._stop = anyio.Event(), anyio.Event()
        self._task = asyncio.create_task(self._run(), name="akv", context=contextvars.Context())

    @property
    def services(self) -> list[PeerService]:
        """The one for the engine's cache, and the one for the memory tier if there is any."""
        return [self.peers] if self._memory is None else [self.peers, self._memory.peers]

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until it ends, or until the control sockets are about to close."""
        assert self._queries is not None
        self._queries.spawn(work)

    def held(self) -> tuple[Held, ...]:
        return (*(held for each in self.services for held in each.held()), *self.stores.held())

    async def started(self) -> None:
        try:
            await self._started.wait()
        except asyncio.CancelledError:
            await self.close(0)
            raise
        if self.error is not None:
            raise self.error

    async def drain(self, timeout: float) -> None:
        await self._start_drain(timeout, then_stop=False).wait()
        await self.stores.drained()
        for service in self.services:
            await service.settle()

    async def close(self, timeout: float) -> None:
        """Drain and close. A cancellation cuts the drain short, but still waits for the close."""
        self._waiting_for_ranks.cancel()
        self._start_drain(timeout, then_stop=True)
        try:
            await asyncio.wait([self._task])  # unlike awaiting the task, this never cancels it
        except asyncio.CancelledError:
            self._start_drain(0, then_stop=True)
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self._task])
            raise

    def _start_drain(self, timeout: float, *, then_stop: bool) -> anyio.Event:
        drained, draining = anyio.Event(), set(self.services)
        self.stores.drain(timeout)

        def finish(service: PeerService) -> None:
            draining.remove(service)
            if not draining:
                drained.set()
                if then_stop:
                    self._stop.set()

        for service in self.services:
            service.start_drain(timeout, self.stores.peers_done, partial(finish, service))
        return drained

    async def _run(self) -> None:
        try:
            await self._run_peers()
            if self._started.is_set():
                await self._stop.wait()
        finally:
            try:
                await self._close_stores()
            finally:
                self._started.set()

    async def _run_peers(self) -> None:
        async def serve(tasks: TaskGroup) -> None:
            try:
                await self._start(tasks)
                self._started.set()
                await self._stop.wait()
            finally:
                if self._queries is not None:
                    self._queries.close()
                if self._memory is not None and self._stop.is_set():
                    await self._memory.close()  # first, while the sockets are still read

        try:
            await self.peers.run(serve)
            self.stores.fail_receives()
            if self._memory is not None:
                await self._memory.close()
        finally:
            await self._sockets.close()
        self.error = next((each.failure for each in self.services if each.failure), None)
        if self.peers.failure is not None and self._started.is_set():
            log("error", "runtime_failed", error=repr(self.error))

    async def _start(self, tasks: TaskGroup) -> None:
        config = self.config
        async with config.cache.memory.lock:  # the cache must not grow or shrink meanwhile
            try:
                bound = await self._sockets.bind(config.listen, config.advertise)
                self.endpoint = await self.peers.open(bound)
                await self.stores.start()
                if self.stores.memory is not None:
                    self._memory = MemoryService(config, self.stores.memory, self._sockets)
                    await self._memory.open(bound)
            except Exception as error:
                if self._ranks is not None:
                    await self._meet(self._ranks, error)
                raise
            info = RankInfo.of(self.endpoint, config)
            ranks = (
                await self._meet(self._ranks, info)
                if self._ranks
                else ReplicaRanks.of({0: info}, 0)
            )
            self._serve(tasks, ranks)

    def _serve(self, tasks: TaskGroup, ranks: ReplicaRanks) -> None:
        config, meaning = self.config, meaning_of(self.config.scope, ranks.geometry)
        self.replica_ranks, self.digest = ranks, digest_of(meaning)
        addresses = tuple(Endpoint.parse(each).address for each in ranks.endpoints)
        if self._memory is not None and len(addresses) > 1:
            check_reaches_own(addresses, config.trusted, config.keys)
        catalog = Catalog(self.digest, ranks.families, ranks.lookahead, addresses)
        self._queries = client = self._sockets.query_client(tasks, config.trusted)
        link = PeerLink(
            catalog, self.endpoint.address, client.ask, client.spawn, self.stores.budget
        )
        receive = self.peers.admission.receive_for
        self.stores.serve(link, config.trusted, receive, ranks.endpoints, ranks.replicas)
        fields = {"endpoint": str(self.endpoint), "transport": config.transport_name}
        log("info", "runtime_started", **fields, keys=bool(config.keys), digest=self.digest)
        self.peers.serve(tasks, self.endpoint, meaning, ranks.replica)
        if self._memory is not None:
            self._memory.serve(catalog, meaning, ranks.replica)
        self._sockets.on_query = Answerer(self._memory, client.spawn).on_query

    async def _meet(self, ranks: Ranks, own: RankInfo | Exception) -> ReplicaRanks:
        with self._waiting_for_ranks:
            return await start_together(ranks.internals, own)
        raise ClosedError("the runtime was closed before the other ranks had started")

    async def _close_stores(self) -> None:
        if not self._stop.is_set():
            self.stores.drain(0)
        unclosed = await self.stores.close(sending=bool(self._memory and self._memory.in_doubt))
        for each in (held := self.stores.held()):
            log("warning", "memory_held", **held_fields(each))
        if unclosed and not held:
            self.error = self.error or MemoryHeldError(f"the stores {unclosed} did not close")
        self.clean = not (self.error or self.held() or unclosed)
        log("info", "runtime_closed", clean=self.clean)
