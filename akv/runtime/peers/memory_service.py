"""Serving a rank's memory tier to other workers."""

import asyncio
import contextvars
from contextlib import suppress
from functools import partial

import anyio
import numpy as np
from anyio.abc import TaskGroup

from akv.cache.layout import NO_PAGE
from akv.cache.scope import Meaning
from akv.errors import AkvError, ProtocolError
from akv.log import log
from akv.outcomes import Result
from akv.prefix.catalog import PAGE_NAME_BYTES, Catalog, PageNames
from akv.prefix.memory.tier import MemoryTier, PinnedPages
from akv.protocol import queries
from akv.protocol.messages import Replica
from akv.protocol.queries import MemoryAnswer, MemoryQuery
from akv.runtime.configuration import Configuration
from akv.runtime.control.sockets import ControlSockets
from akv.runtime.peers.service import PeerService
from akv.ticket import Endpoint, Ticket
from akv.transfers.table import TransferTable
from akv.transfers.transfer import Transfer

_LONGEST_SEND = 60.0  # seconds for which a peer may keep pages from eviction


class MemoryService:
    """Answers queries, and sends the pages that they ask for.

    The tier is a cache of its own, so it has a second protocol core, behind the runtime's control
    address. Its sends are ordinary ones. Their pages stay pinned until that core releases them.
    """

    def __init__(self, config: Configuration, tier: MemoryTier, sockets: ControlSockets) -> None:
        self._config, self._tier = config.for_memory(tier.cache), tier
        self.peers = PeerService(self._config, TransferTable(tier.cache, alone=True), sockets)
        self._opened = asyncio.get_running_loop().create_future()
        self._stop = anyio.Event()

    @property
    def in_doubt(self) -> bool:
        """After `close`, whether a write may still read the tier."""
        return bool(self.peers.failure or self.peers.held())

    async def open(self, bound: Endpoint) -> None:
        """Start it under a task of its own, which no cancellation reaches. Always call `close`."""
        work = self._run(bound._replace(memory=True))
        self._task = asyncio.create_task(work, name="akv-memory", context=contextvars.Context())
        await asyncio.wait([self._opened, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self.peers.failure is not None:
            raise self.peers.failure

    def serve(self, catalog: Catalog, meaning: Meaning, replica: Replica) -> None:
        self._catalog, self._replica = catalog, replica
        self.peers.serve(self._opened.result(), self._endpoint, meaning, replica)

    async def close(self) -> None:
        self._stop.set()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._task])

    def answer(self, query: MemoryQuery) -> MemoryAnswer:
        """Raises an `AkvError` that says why the caller is refused."""
        catalog, tier, replica = self._catalog, self._tier, self._replica
        if not self._config.trusted.trusts(Endpoint.parse(query.caller)):
            raise ProtocolError(f"{query.caller} is not among its peers=")
        for what, ours, theirs in (
            ("the digest of its scope and geometry", catalog.digest, query.digest),
            ("its page size", catalog.unit, query.unit),
            ("its lookahead", catalog.lookahead, query.lookahead),
        ):
            if ours != theirs:
                raise ProtocolError(f"{what} is {ours}, and ours is {theirs}")
        if len(query.names) % PAGE_NAME_BYTES:
            raise ProtocolError("the query's names are cut short")
        names = PageNames(query.names, query.unit)
        tokens = tier.longest(names, catalog.step)
        if query.key is not None and 0 < tokens == names.tokens:
            self._send(names, query.key, min(query.timeout, _LONGEST_SEND))
        incarnation = self._config.incarnation
        return MemoryAnswer(
            query.number, tokens, replica.name, catalog.ranks, replica.rank, incarnation
        )

    def _send(self, names: PageNames, key: str, timeout: float) -> None:
        tier, tokens, pages = self._tier, names.tokens, {}
        located = tier.locate(names, tier.stops(0, tokens, tokens))
        for (_, stops, kept), group in zip(located, tier.cache.layout.groups, strict=True):
            pages[group.name] = table = np.full(group.pages_for(tokens), NO_PAGE)
            table[stops // (group.page_tokens or tokens) - 1] = kept
        ticket, pinned = Ticket(key, source=str(self._endpoint), tokens=tokens), tier.pin(located)
        try:
            send = self.peers.admission.send(ticket, pages, None, 1, timeout, timeout)
        except AkvError:  # nothing was started
            pinned.let_go()
            raise
        send.on_release(partial(self._released, pinned))

    def _released(self, pinned: PinnedPages, send: Transfer) -> None:
        pinned.let_go()
        if isinstance(result := send.internals.outcome, Result):
            self._tier.counts["served_bytes"] += result.bytes

    async def _run(self, bound: Endpoint) -> None:
        async def serve(tasks: TaskGroup) -> None:
            self._endpoint = await self.peers.open(bound)
            self._opened.set_result(tasks)
            await self._stop.wait()

        await self.peers.run(serve)
        if self.peers.failure is not None and self._opened.done():
            log("error", "memory_service_failed", error=repr(self.peers.failure))


def answer_query(service: MemoryService | None, data: bytes) -> bytes | None:
    """Answer a caller whose key has been accepted. A query that cannot be read gets no answer."""
    with suppress(ProtocolError, MemoryError):
        query = queries.decode(data, MemoryQuery)
        try:
            if service is None:
                raise ProtocolError("it has no memory tier")
            return queries.encode(service.answer(query))
        except AkvError as error:
            return queries.encode(MemoryAnswer(query.number, refusal=f"it refuses: {error}"[:4096]))
    return None
