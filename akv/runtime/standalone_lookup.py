"""Lookups from a process that has no cache, such as an engine's scheduler."""

import asyncio
import os
from collections.abc import AsyncIterator, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager
from typing import Any, Self

import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal

from akv.errors import ClosedError, ConfigError
from akv.prefix.catalog import Catalog
from akv.prefix.lookup import Lookups
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.pacing import LoopBudget
from akv.prefix.peers.remote import PeerLink
from akv.prefix.peers.sources import Hint
from akv.prefix.prompt import Prompt
from akv.prefix.tier import Tier, route
from akv.protocol.queries import MemoryAnswer, MemoryQuery
from akv.runtime.configuration import check_exposure, check_reaches_own
from akv.runtime.control.keys import Keys
from akv.runtime.control.queries import query_client
from akv.runtime.load_backends import check_peer_tiers, tier_of
from akv.settings import MiB, StoreSettings
from akv.telemetry.statistics import Counters, Statistics
from akv.ticket import is_count
from akv.trust import LOOPBACK, PeerList, TrustedPeers


class PrefixLookup:
    """Answers as `Runtime.lookup` does, on a thread of its own. Enter it once, with `with`.

    Args:
        catalog: `Runtime.catalog`, from any rank of the engine that will fetch.
        stores: That runtime's `stores`.
        key, peers, insecure: That runtime's too. They apply to asking a memory tier or a peer.

    Raises:
        ConfigError: An argument is not usable or, on entry, a store did not start.
    """

    def __init__(
        self,
        catalog: bytes,
        stores: Sequence[str | os.PathLike[str] | StoreSettings],
        *,
        key: str | os.PathLike[str] | None = None,
        peers: PeerList | None = None,
        insecure: bool = False,
    ) -> None:
        try:
            self._catalog = msgspec.msgpack.decode(catalog, type=Catalog)
        except (TypeError, msgspec.DecodeError) as error:
            raise ConfigError(f"catalog must be a runtime's `catalog`: {error}") from None
        self._trusted = TrustedPeers(LOOPBACK if peers is None else peers)
        check_exposure(None, self._trusted, keyed=key is not None, insecure=insecure)
        self._keys = None if key is None else Keys(key, self._trusted)
        try:
            tiers = list(map(tier_of, stores if isinstance(stores, list | tuple) else [stores]))
            check_peer_tiers(tiers, self._trusted)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        self._tiers, self._counters = route(tiers, "fetch"), Counters()
        if any(isinstance(tier, MemoryTier) for tier in self._tiers):
            check_reaches_own(self._catalog.ranks, self._trusted, self._keys)
        link = PeerLink(self._catalog, self._catalog.ranks[0], self._ask, self._spawn, LoopBudget())
        self._lookups = Lookups(
            link, self._trusted, self._tiers, self._counters.lookups, local=False
        )
        self._portal: BlockingPortal | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(self._open()))
            self._portal, self._stack = portal, stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._portal = None
        self._stack.close()

    def submit(
        self, prompt: Prompt, *, tokens: int | None = None, source: Hint = None
    ) -> Future[int]:
        """Start a lookup of at most `tokens`, and return at once. A store that fails is a miss."""
        if self._portal is None:
            raise ClosedError("the lookup has not started, or has closed: enter it with `with`")
        if not isinstance(prompt, Prompt):
            raise ConfigError(f"expected an akv.Prompt, not a {type(prompt).__name__}")
        count = len(prompt) if tokens is None else tokens
        if not is_count(count) or count > len(prompt):
            raise ConfigError(f"tokens must be an integer from 0 to {len(prompt)}, not {count!r}")
        hinted = self._lookups.peers.check(source)
        return self._portal.start_task_soon(self._lookups.lookup, prompt, int(count), hinted)

    def statistics(self) -> Statistics:
        """Return the counts of its lookups and its stores. Any thread may call it."""
        return self._counters.statistics(self._lookups.peers.statistics(self._tiers))

    async def _ask(self, address: str, query: MemoryQuery) -> MemoryAnswer:
        return await self._client.ask(address, query)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._client.spawn(work)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        shared = [tier for tier in self._tiers if isinstance(tier, Tier)]
        try:
            for tier in shared:
                await tier.start(MiB, ["fetch"])  # lookups never touch these slots
            async with query_client(self._keys, self._trusted) as self._client:
                yield
        finally:
            await asyncio.gather(*(tier.close() for tier in shared))
            self._counters.closed = True
