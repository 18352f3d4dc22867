"""Filling pages from the memory tier, then from peers, and then from the shared stores."""

from collections.abc import Sequence

from akv.cache.layout import Tables
from akv.outcomes import Shortfall
from akv.prefix.catalog import PageNames
from akv.prefix.job import StoreContext, StoreJob
from akv.prefix.memory import copies
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.peers.receives import PeerReceives
from akv.prefix.prompt import Prompt
from akv.prefix.reads import StoreReads
from akv.prefix.tier import BaseTier, Tier
from akv.ticket import Ticket


class FetchJob(StoreJob):
    """Asks each kind of tier in turn for the tokens that those before it did not have."""

    direction = "fetch"

    def __init__(
        self,
        context: StoreContext,
        prompt: Prompt,
        ticket: Ticket,
        tables: Tables,
        tiers: Sequence[BaseTier],
        have: int,
        target: int,
        peers: PeerReceives,
    ) -> None:
        super().__init__(context, prompt, ticket, tables, tiers, have)
        self._target, self._peers = target, peers
        self._memory = next((tier for tier in tiers if isinstance(tier, MemoryTier)), None)
        self._loaded = have  # how many tokens there are after the memory tier's part
        self._reads: StoreReads | None = None

    @property
    def uses_peers(self) -> bool:
        return bool(self._peers.sources)

    @property
    def _arrived(self) -> int:
        return self._reads.arrived if self._reads else max(self._loaded, self._peers.arrived)

    async def _run(self) -> None:
        have, target = self.have, self._target
        if have < target and (self._memory or self._peers.sources):
            names = await self.lister.page_names(target)
            if self._memory:
                self._loaded = await copies.load(self, self._memory, names)
            if self._loaded < target:
                await self._peers.run(self, names, self._loaded)
        stores, before = [tier for tier in self._tiers if isinstance(tier, Tier)], self._arrived
        if stores and before < target:
            self._reads = StoreReads(self, stores, before, target)
            await self._reads.run()
            if self._memory and self._arrived > before:
                await self._promote(self._memory, names)

    async def _promote(self, tier: MemoryTier, names: PageNames) -> None:
        """Copy what has arrived into the memory tier, unless another job is adding pages."""
        if not self.promotes or not tier.saving.value:
            return
        target = self._target
        tokens = self._arrived - self._arrived % self.context.catalog.step
        stops = {
            group: ranges
            for group, ranges in tier.stops(0, tokens, target).items()
            if tokens == target or tier.families[group].page_tokens  # state is only at the target
        }
        if self.context.catalog.whole or tier.could_hold(stops):
            async with tier.saving:
                await copies.save(self, tier, names.up_to(tokens), stops)

    def _achieved(self, cause: Shortfall | None) -> tuple[int, Shortfall | None]:
        tokens = self.context.catalog.usable(self.have, self._target, self._arrived)
        if tokens == self._target:
            return tokens, None
        return tokens, (self._reads.shortfall(cause) if self._reads else cause) or self._peers.cause
