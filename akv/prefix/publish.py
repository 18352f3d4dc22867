"""Saving pages to the stores. They are copied into slots, and released before those are written."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import compress, islice

import anyio
import anyio.lowlevel

from akv.backends import Store
from akv.cache.layout import Tables
from akv.prefix.batches import Placed, payload_bytes
from akv.prefix.catalog import Family, Names
from akv.prefix.job import Ends, Job, Stock
from akv.prefix.lookup import present
from akv.prefix.prompt import Prompt
from akv.prefix.tier import Slot, Tier
from akv.ticket import Ticket

_ASKED_AT_ONCE = 256


class Publish(Job):
    """Each tier has a copy of its own, so that a slow one holds up no other."""

    def __init__(
        self,
        stock: Stock,
        ticket: Ticket,
        tables: Tables,
        ends: Ends,
        tiers: Sequence[Tier],
        have: int,
        history: int,
    ) -> None:
        super().__init__(stock, ticket, tables, ends)
        self._tiers, self._have, self._history = tiers, have, history
        self._uncopied, self._unfinished = set(tiers), set(tiers)
        self._head: list[str] = []

    async def run(self, prompt: Prompt) -> None:
        catalog, tokens = self._stock.catalog, self._ticket.tokens
        async with self._stock.naming:
            names = await Names.of(catalog, prompt, tokens)
            await anyio.lowlevel.checkpoint()  # only one publish names its entries at each turn
            if len(prompt) - tokens < catalog.step:  # the last chunk: the head must outlast it
                head = self._entries(names, self._earlier_stops, share=True)
                while some := [entry.name for entry in islice(head, _ASKED_AT_ONCE)]:
                    self._head += some
                    await anyio.lowlevel.checkpoint()
        async with anyio.create_task_group() as tasks:
            for tier in self._tiers:
                tasks.start_soon(self._save, tier, names)

    def give_way(self) -> None:
        """Someone waits for the pages."""
        if self._uncopied:
            self.halt()

    def _tokens(self) -> int:
        for tier in self._unfinished:
            tier.counts["dropped"] += 1
        tokens = self._ticket.tokens
        stored = len(self._unfinished) < len(self._tiers)
        return max(self._have, tokens - tokens % self._stock.catalog.step) if stored else self._have

    def _stops(self, family: Family) -> list[range]:
        tokens = self._ticket.tokens
        if family.page_tokens is None and tokens % self._stock.catalog.step:
            return []  # no lookup would ask for this state
        return family.stops(self._have, tokens, self._history)

    def _earlier_stops(self, family: Family) -> list[range]:
        return family.stops(0, self._have, self._ticket.tokens) if family.page_tokens else []

    async def _save(self, tier: Tier, names: Names) -> None:
        writes, used = list[asyncio.Future[int | None]](), list[str]()
        async with tier.publishing:
            copied = await self._copy_all(tier, names, writes, used)
        self._uncopied.remove(tier)
        if not self._uncopied:
            self._stop_copying()
        written = await asyncio.gather(*writes)
        self.moved += sum(filter(None, written))
        if copied and None not in written:
            self._unfinished.remove(tier)
        touch(tier, self._head + used)

    async def _copy_all(
        self, tier: Tier, names: Names, writes: list[asyncio.Future[int | None]], used: list[str]
    ) -> bool:
        wanted, batches = self._entries(names, self._stops, share=True), self._stock.batches
        while some := list(islice(wanted, _ASKED_AT_ONCE)):
            used += (asked := [entry.name for entry in some])
            if (found := await present(tier, "publish", asked)) is None:
                return False
            for batch in batches.cut(compress(some, (~found).tolist())):
                if not await tier.wait_for_slot("publish"):
                    return False
                with tier.slot("publish", self._ticket) as slot:
                    placed = batches.place(batch, slot.address)
                    await self._copy(self._stock.gathering, slot, partial(batches.gather, placed))
                    writes.append(write(tier, slot, placed))
                if not tier.serves("publish"):
                    return False
        return True


def write(tier: Tier, slot: Slot, batch: list[Placed]) -> asyncio.Future[int | None]:
    """Start to write sealed entries. The answer is how many bytes of cache they hold."""

    async def call(store: Store) -> int:
        await store.write([each.entry.name for each in batch], [each.value for each in batch])
        size = payload_bytes(batch)
        tier.counts.update(published_bytes=size)
        return size

    return tier.call("publish", call, slot)


def touch(tier: Tier, names: list[str]) -> None:
    """A prefix is no use without its head, so that is what a store should evict last."""
    if names and tier.settings.publish:
        tier.call("publish", lambda store: store.touch(names[::-1]))
