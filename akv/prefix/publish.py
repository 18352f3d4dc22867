"""Saving pages to the stores. Pages are copied into slots, and released before the writes end."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import compress, islice

import anyio

from akv.backends import Store
from akv.cache.layout import Tables
from akv.outcomes import Shortfall
from akv.prefix.batches import SlotEntry, payload_bytes
from akv.prefix.catalog import EntryFamily
from akv.prefix.job import StoreContext, StoreJob
from akv.prefix.listing import ENTRIES_AT_ONCE, Stops
from akv.prefix.memory import copies
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.prompt import Prompt
from akv.prefix.room import StoreRoom
from akv.prefix.search import present
from akv.prefix.slots import StoreSlot
from akv.prefix.tier import BaseTier, Tier
from akv.ticket import Ticket

_Writes = set[asyncio.Future[int | None]]


class PublishJob(StoreJob):
    """Copies the pages once for each tier, so that a slow tier holds up no other."""

    direction = "publish"

    def __init__(
        self,
        context: StoreContext,
        prompt: Prompt,
        ticket: Ticket,
        tables: Tables,
        tiers: Sequence[BaseTier],
        have: int,
        history: int,
    ) -> None:
        super().__init__(context, prompt, ticket, tables, tiers, have)
        self._history = history
        self._tokens = context.catalog.nameable(prompt, ticket.tokens)
        self._uncopied, self._unfinished = set(tiers), set(tiers)
        self._troubles: dict[BaseTier, Shortfall] = {}
        self._stored = have  # the most tokens that one tier has
        rest = context.catalog.nameable(prompt, len(prompt)) - self._tokens
        # The last chunk marks the whole prompt as used, so that its head is evicted last.
        self._used_from = 0 if rest < context.catalog.step else have

    async def _run(self) -> None:
        if await self._is_blank():
            cause = "its last token's cache is all zeros: give tokens= only what has been computed"
            self.record.observer.log("warning", "publish_not_computed", cause=cause)
            self.halt("not_computed")
            return
        async with anyio.create_task_group() as tasks:
            for tier in self._tiers[1:]:
                tasks.start_soon(self._save, tier)
            await self._save(self._tiers[0])

    def give_way(self) -> None:
        """Stop if there is still copying to do, because somebody is waiting for the pages."""
        if self._uncopied:
            self.halt("pages_needed")

    def _achieved(self, cause: Shortfall | None) -> tuple[int, Shortfall | None]:
        for tier in self._unfinished:
            tier.counts["dropped"] += 1
        if self._stored >= self._whole(self._tokens):
            return self._stored, None
        return self._stored, cause or next(iter(self._troubles.values()), None)

    async def _is_blank(self) -> bool:
        check = partial(self.context.is_blank, self.tables)
        on_host = self.context.transfers.cache.device.type == "cpu"
        return self.copying and (check() if on_host else await self.copy(None, check))

    def _whole(self, tokens: int) -> int:
        return tokens - tokens % self.context.catalog.step

    def _stops(self, family: EntryFamily, tokens: int, start: int) -> list[range]:
        """List this publish's pages below `tokens`, and earlier chunks' pages from `start` on."""
        if family.page_tokens is None:  # no lookup would ask for a state off a boundary
            exact = tokens == self.ticket.tokens == self._whole(tokens)
            return family.stops(self.have, tokens, tokens) if exact else []
        earlier = family.stops(start, min(self.have, tokens), self.ticket.tokens)
        return earlier + family.stops(self.have, tokens, self._history)

    def _up_to(self, tokens: int, start: int) -> Stops:
        return self.lister.stops(lambda family: self._stops(family, tokens, start))

    def _room(self, tier: Tier) -> StoreRoom | None:
        if (capacity := tier.capacity) is None:
            return None
        catalog, stops = self.context.catalog, partial(self._stops, start=0)
        return StoreRoom(catalog, capacity, stops, self.have, self._tokens, self._history)

    async def _save(self, tier: BaseTier) -> None:
        if isinstance(tier, MemoryTier):
            await self._save_in_memory(tier)
        else:
            assert isinstance(tier, Tier)
            await self._save_in_store(tier)

    async def _save_in_memory(self, tier: MemoryTier) -> None:
        stops = {n: self._stops(each, self._tokens, 0) for n, each in enumerate(tier.families)}
        tokens, fits = self.have, tier.could_hold(stops)
        if fits or self._has_every_prefix(tier):
            names = await self.lister.page_names(self._tokens)
            async with tier.saving:
                reach, added = await copies.save(self, tier, names, stops)
            tokens = self._tokens if reach == names.tokens else reach
            self.moved += added
        self._copied(tier)
        if fits and tokens < self._tokens:  # readers have pinned the other pages
            self._troubles[tier] = "store_failed"
        self._saved(tier, tokens)

    def _has_every_prefix(self, tier: MemoryTier) -> bool:
        """Whether the leading pages would be of use alone. If not, they would only evict others."""
        return all(
            family.whole
            or (family.page_tokens and not self.have and not family.stale(self._history))
            for family in tier.families
        )

    async def _save_in_store(self, tier: Tier) -> None:
        writes, room = _Writes(), self._room(tier)
        tokens = room.fitting() if room else self._tokens
        async with tier.publishing:
            if not await self._copy_all(tier, tokens, writes):
                self._troubles.setdefault(tier, tier.trouble("publish"))
        self._copied(tier)
        if writes:
            await asyncio.wait(writes)
        if tier not in self._troubles:
            self.lister.touch_later(tier, self._up_to(tokens, self._used_from))
            self._saved(tier, tokens)
            await self.lister.report(tier, self._up_to(tokens, self.have))

    def _copied(self, tier: BaseTier) -> None:
        self._uncopied.remove(tier)
        if not self._uncopied:
            self._stop_copying()

    def _saved(self, tier: BaseTier, tokens: int) -> None:
        self._stored = max(self._stored, self._whole(tokens))
        if tokens == self._tokens:
            self._unfinished.remove(tier)
        else:
            self._troubles.setdefault(tier, "too_long")

    async def _copy_all(self, tier: Tier, tokens: int, writes: _Writes) -> bool:
        def written(write: asyncio.Future[int | None]) -> None:
            writes.remove(write)
            if (size := write.result()) is None:
                self._troubles.setdefault(tier, tier.trouble("publish"))
            else:
                self.moved += size

        budget, batches, first = self.context.budget, self.context.batches, True
        await budget.turn()
        if not tier.serves("publish"):
            return False
        names = await self.lister.names(self.have, tokens)
        wanted = self.lister.entries(names, self._up_to(tokens, self.have))
        while some := list(islice(wanted, ENTRIES_AT_ONCE)):
            if (found := await present(tier, "publish", [entry.name for entry in some])) is None:
                return False
            for batch in batches.cut(compress(some, (~found).tolist())):
                if first:
                    await self._protect_head(tier, batch[0].start)
                    first = False
                if tier in self._troubles or not await tier.reserve_slot("publish"):
                    return False
                with tier.slots["publish"].use(self.ticket) as slot:
                    await budget.turn()
                    placed = batches.place(batch, slot.address)
                    await self.copy(slot, partial(batches.gather, placed))
                    writes.add(writing := write(tier, slot, placed))
                    writing.add_done_callback(written)
            await budget.turn()
        return True

    async def _protect_head(self, tier: Tier, tokens: int) -> None:
        """A full store must not evict a prompt's first `tokens` to make room for the rest."""
        room = self._room(tier)
        if room and any(head := self._up_to(tokens, 0 if room.crowded else self._used_from)):
            await self.lister.touch(tier, head)


def write(
    tier: Tier, slot: StoreSlot, batch: list[SlotEntry], *, report: bool = False
) -> asyncio.Future[int | None]:
    """Start to write sealed entries. The future gives how many bytes of cache they hold."""

    async def call(store: Store) -> int:
        await store.write([each.entry.name for each in batch], [each.value for each in batch])
        size = payload_bytes(batch)
        tier.counts.update(published_bytes=size)
        if report:
            tier.report(each.entry for each in batch)
        return size

    return tier.call("publish", call, slot)
