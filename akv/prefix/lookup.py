"""Finding the longest prefix that any tier can serve."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from akv.prefix.catalog import PageNames
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.peers.remote import PeerLink, RemoteMemory
from akv.prefix.peers.sources import Candidates, Hint, PeerSources, PeerTier
from akv.prefix.prompt import Prompt
from akv.prefix.search import StoreSearches
from akv.prefix.tier import BaseTier, Tier
from akv.trust import TrustedPeers


class Lookups:
    """Asks this engine's memory tiers first, and then its peers and the shared stores at once.

    Args:
        tiers: Those that lookups may use.
        local: The memory tier is in this process, and the engine has no other rank.
    """

    def __init__(
        self,
        link: PeerLink,
        trusted: TrustedPeers,
        tiers: Sequence[BaseTier],
        counts: Counter[str],
        *,
        local: bool,
    ) -> None:
        self._catalog, self._budget, self._counts = link.catalog, link.budget, counts
        self.peers = PeerSources([t for t in tiers if isinstance(t, PeerTier)], link, trusted)
        self._stores = StoreSearches(
            link.catalog, [t for t in tiers if isinstance(t, Tier)], link.budget
        )
        self._memory: MemoryTier | RemoteMemory | None = None
        for tier in tiers:
            if isinstance(tier, MemoryTier):
                timeout = tier.settings.timeout
                self._memory = tier if local else RemoteMemory(link.caller, tier, link, timeout)

    async def lookup(self, prompt: Prompt, tokens: int, hint: Hint) -> int:
        found, peers, most = 0, self.peers.of(hint), self._catalog.nameable(prompt, tokens)
        if prompt.named:
            with suppress(MemoryError):
                found = await self._longest(prompt, most - most % self._catalog.step, peers)
        self._counts.update(lookups=1, hits=int(found > 0), asked=tokens, found=found)
        return found

    async def _longest(self, prompt: Prompt, tokens: int, peers: Candidates) -> int:
        if not tokens or not (self._memory or peers):
            return await self._stores.longest(prompt, tokens)
        names = await PageNames.of(self._catalog, prompt, tokens, self._budget)
        if (own := await self._in_memory(names)) == tokens:
            return own
        if not peers:
            return max(own, await self._stores.longest(prompt, tokens))
        return max(
            await asyncio.gather(peers.longest(names, own), self._stores.longest(prompt, tokens))
        )

    async def _in_memory(self, names: PageNames) -> int:
        if isinstance(self._memory, MemoryTier):
            return await self._memory.longest(names, self._catalog.step)
        return await self._memory.longest(names) if self._memory else 0
