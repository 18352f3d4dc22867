"""Serving a rank's memory tier to other workers."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import numpy as np
from anyio.abc import TaskGroup
from msgspec.structs import replace

from akv.cache.layout import NO_PAGE
from akv.cache.scope import Meaning
from akv.errors import AkvError, OverloadedError, ProtocolError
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
from akv.transfers.table import TransferRecord, TransferTable

_LONGEST_SEND = 60.0  # seconds for which a peer may keep pages from eviction
_LONGEST_CLAIM = 5.0  # a caller makes no claim if another rank has fewer tokens
_MOST_QUERIES = 4096  # that are being answered


class MemoryService:
    """Answers queries, and sends the pages that they ask for.

    The tier is a cache of its own, so it has a second protocol core, behind the runtime's control
    address. Its sends are ordinary ones. Their pages stay pinned until that core releases them.
    """

    def __init__(self, config: Configuration, tier: MemoryTier, sockets: ControlSockets) -> None:
        self._config, self._tier = config.for_memory(tier.cache), tier
        self._transfers = TransferTable(tier.cache, alone=True)
        self.peers = PeerService(self._config, self._transfers, sockets)
        self._opened = asyncio.get_running_loop().create_future()
        self._stop = anyio.Event()

    @property
    def in_doubt(self) -> bool:
        """After `close`, whether a write may still read the tier."""
        served = self.peers.core is not None
        return served and bool(self.peers.failure or self.peers.held())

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

    async def answer(self, query: MemoryQuery) -> MemoryAnswer:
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
        tokens = await tier.longest(names, catalog.step)
        if query.key is not None and 0 < tokens == names.tokens:
            sending = await self._send(names, query.key, min(query.timeout, _LONGEST_SEND))
            tokens = tokens if sending else 0
        incarnation = self._config.incarnation
        return MemoryAnswer(
            query.number, tokens, replica.name, catalog.ranks, replica.rank, incarnation
        )

    async def _send(self, names: PageNames, key: str, timeout: float) -> bool:
        """Start a send of all of `names`. Return false if some have gone, or there is no room."""
        tier, tokens, pages = self._tier, names.tokens, {}
        ticket = Ticket(key, source=str(self._endpoint), tokens=tokens)
        claim = min(timeout, _LONGEST_CLAIM)
        with tier.pinning() as pinned:
            located = await tier.find(names, tier.stops(0, tokens, tokens), pinned)
            for (_, stops, tier_pages), group in zip(
                located, tier.cache.layout.groups, strict=True
            ):
                if (tier_pages == NO_PAGE).any():
                    return False
                pages[group.name] = table = np.full(group.pages_for(tokens), NO_PAGE)
                table[stops // (group.page_tokens or tokens) - 1] = tier_pages
            try:
                self.peers.admission.send(ticket, pages, None, 1, claim, timeout)
            except OverloadedError:
                return False
            finally:  # even a call that ran out of memory may have started the send
                record = next(reversed(self._transfers.records.values()), None)
                if record is not None and record.ticket is ticket:
                    pinned.keep()
                    record.release_callbacks.append(partial(self._released, pinned, record))
        return True

    def _released(self, pinned: PinnedPages, send: TransferRecord) -> None:
        pinned.let_go()
        if isinstance(result := send.outcome, Result):
            self._tier.counts["served_bytes"] += result.bytes

    async def _run(self, bound: Endpoint) -> None:
        async def serve(tasks: TaskGroup) -> None:
            self._endpoint = await self.peers.open(bound)
            self._opened.set_result(tasks)
            await self._stop.wait()

        await self.peers.run(serve)
        if self.peers.failure is not None and self._opened.done():
            log("error", "memory_service_failed", error=repr(self.peers.failure))


class Answerer:
    """Answers the queries of callers whose keys have been accepted, each in a task."""

    def __init__(
        self, service: MemoryService | None, spawn: Callable[[Coroutine[Any, Any, None]], None]
    ) -> None:
        self._service, self._spawn, self._open = service, spawn, 0

    def on_query(self, data: bytes, reply: Callable[[bytes], None]) -> None:
        """A query that cannot be read gets no answer. One too many is told of no tokens."""
        with suppress(ProtocolError, MemoryError):
            query = queries.decode(data, MemoryQuery)
            if self._open >= _MOST_QUERIES:
                query = replace(query, names=b"")
            self._spawn(self._answer(query, reply))
            self._open += 1

    async def _answer(self, query: MemoryQuery, reply: Callable[[bytes], None]) -> None:
        try:
            if self._service is None:
                raise ProtocolError("it has no memory tier")
            reply(queries.encode(await self._service.answer(query)))
        except (AkvError, MemoryError) as error:
            refusal = f"it refuses: {str(error) or repr(error)}"[:4096]
            reply(queries.encode(MemoryAnswer(query.number, refusal=refusal)))
        finally:
            self._open -= 1
