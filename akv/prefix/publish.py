"""Saving pages to the stores. Pages are copied into slots, and released before the writes end."""

import asyncio
import math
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
from akv.prefix.lookup import present
from akv.prefix.prompt import Prompt
from akv.prefix.slots import StoreSlot
from akv.prefix.tier import Tier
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
        tiers: Sequence[Tier],
        have: int,
        history: int,
    ) -> None:
        super().__init__(context, prompt, ticket, tables, tiers, have)
        self._history = history
        self._uncopied, self._unfinished = set(tiers), set(tiers)
        self._troubles: dict[Tier, Shortfall] = {}
        self._stored = have  # the most tokens that one tier has
        # The last chunk marks the whole prompt as used, so that its head is evicted last.
        self._used_from = 0 if len(prompt) - ticket.tokens < context.catalog.step else have

    async def _run(self) -> None:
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
        if self._stored >= self._whole(self._ticket.tokens):
            return self._stored, None
        return self._stored, cause or next(iter(self._troubles.values()), None)

    def _whole(self, tokens: int) -> int:
        return tokens - tokens % self._context.catalog.step

    def _up_to(self, tokens: int, start: int) -> Stops:
        """List this publish's pages below `tokens`, and earlier chunks' pages from `start` on."""

        def stops(family: EntryFamily) -> list[range]:
            if family.page_tokens is None:  # no lookup would ask for a state off a boundary
                exact = tokens == self._ticket.tokens == self._whole(tokens)
                return family.stops(self._have, tokens, tokens) if exact else []
            earlier = family.stops(start, min(self._have, tokens), self._ticket.tokens)
            return earlier + family.stops(self._have, tokens, self._history)

        return self._lister.stops(stops)

    def _room(self, tier: Tier) -> int:
        """Return how many of the tokens fit in a store. More would only evict the first ones."""
        tokens, step = self._ticket.tokens, self._context.catalog.step
        if (capacity := tier.capacity) is None:
            return tokens
        share = sum(
            part.family.slices * step / part.family.page_tokens / max(1, capacity(part.entry_bytes))
            for part in self._context.slices
            if part.family.page_tokens and part.family.whole
        )
        steps = math.floor(1 / share + 1e-9) if share else tokens
        return tokens if steps >= tokens // step else steps * step

    async def _save(self, tier: Tier) -> None:
        writes, tokens = _Writes(), self._room(tier)
        async with tier.publishing:
            if not await self._copy_all(tier, tokens, writes):
                self._troubles.setdefault(tier, tier.trouble("publish"))
        self._uncopied.remove(tier)
        if not self._uncopied:
            self._stop_copying()
        if writes:
            await asyncio.wait(writes)
        if tier not in self._troubles:
            self._stored = max(self._stored, self._whole(tokens))
            self._lister.touch_later(tier, self._up_to(tokens, self._used_from))
            if tokens == self._ticket.tokens:
                self._unfinished.remove(tier)
            else:
                self._troubles[tier] = "too_long"

    async def _copy_all(self, tier: Tier, tokens: int, writes: _Writes) -> bool:
        def written(write: asyncio.Future[int | None]) -> None:
            writes.remove(write)
            if (size := write.result()) is None:
                self._troubles.setdefault(tier, tier.trouble("publish"))
            else:
                self._moved += size

        budget, batches, first = self._context.budget, self._context.batches, True
        await budget.turn()
        if not tier.serves("publish"):
            return False
        names = await self._lister.names(self._have, tokens)
        wanted = self._lister.entries(names, self._up_to(tokens, self._have))
        while some := list(islice(wanted, ENTRIES_AT_ONCE)):
            if (found := await present(tier, "publish", [entry.name for entry in some])) is None:
                return False
            for batch in batches.cut(compress(some, (~found).tolist())):
                if first:
                    await self._protect_head(tier, batch[0].start)
                    first = False
                if tier in self._troubles or not await tier.reserve_slot("publish"):
                    return False
                with tier.slots["publish"].use(self._ticket) as slot:
                    await budget.turn()
                    placed = batches.place(batch, slot.address)
                    await self._copy(slot, partial(batches.gather, placed))
                    writes.add(writing := write(tier, slot, placed))
                    writing.add_done_callback(written)
            await budget.turn()
        return True

    async def _protect_head(self, tier: Tier, tokens: int) -> None:
        """A full store must not evict a prompt's first `tokens` to make room for the rest."""
        if tier.capacity and any(head := self._up_to(tokens, self._used_from)):
            await self._lister.touch(tier, head)


def write(tier: Tier, slot: StoreSlot, batch: list[SlotEntry]) -> asyncio.Future[int | None]:
    """Start to write sealed entries. The future gives how many bytes of cache they hold."""

    async def call(store: Store) -> int:
        await store.write([each.entry.name for each in batch], [each.value for each in batch])
        size = payload_bytes(batch)
        tier.counts.update(published_bytes=size)
        return size

    return tier.call("publish", call, slot)
