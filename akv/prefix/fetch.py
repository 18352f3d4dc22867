"""Filling pages from the stores. A store writes into a slot, and only checked bytes go further."""

from collections.abc import Iterator, Sequence
from functools import partial

import anyio
import numpy as np

from akv.backends import Store
from akv.cache.layout import Tables
from akv.prefix import entries
from akv.prefix.catalog import Names
from akv.prefix.job import Ends, Entry, Job, Stock, places
from akv.prefix.packing import Bytes
from akv.prefix.prompt import Prompt
from akv.prefix.publish import touch, write
from akv.prefix.tier import Tier
from akv.ticket import Ticket

_Found = list[tuple[Entry, Bytes]]


class Fetch(Job):
    def __init__(
        self,
        stock: Stock,
        ticket: Ticket,
        tables: Tables,
        ends: Ends,
        tiers: Sequence[Tier],
        have: int,
        target: int,
    ) -> None:
        super().__init__(stock, ticket, tables, ends)
        self._tiers, self._have, self._target = tiers, have, target
        self._hole = target  # the first token that is known to be lost
        self._next = have  # the first of those that have not been asked for
        self._pending: list[int] = []  # the first token of each batch under way
        self._used: dict[Tier, list[str]] = {tier: [] for tier in tiers}

    async def run(self, prompt: Prompt) -> None:
        have, target = self._have, self._target
        names = await Names.of(self._stock.catalog, prompt, target)
        wanted = self._entries(names, lambda f: f.stops(have, target, target), share=False)
        batches = self._in_turn(self._batches(wanted))
        async with anyio.create_task_group() as workers:
            for _ in range(max(tier.slots for tier in self._tiers)):
                workers.start_soon(self._work, batches)
        for tier, used in self._used.items():
            touch(tier, used)

    def _tokens(self) -> int:
        arrived = min(self._hole, self._next, *self._pending)
        return self._stock.catalog.usable(self._have, self._target, arrived)

    def _in_turn(self, batches: Iterator[list[Entry]]) -> Iterator[list[Entry]]:
        """Hand batches out, knowing of each where the later ones begin."""
        batch = next(batches, None)
        while batch is not None and batch[0].start < self._hole:
            following = next(batches, None)
            self._pending.append(min(entry.start for entry in batch))
            # Groups with larger pages come later in the order, and begin up to a step earlier.
            step = self._stock.catalog.step
            self._next = following[0].start // step * step if following else self._target
            yield batch
            batch = following
        if batch is None:
            self._next = self._target

    async def _work(self, batches: Iterator[list[Entry]]) -> None:
        for batch in batches:
            lacking = batch
            for number, tier in enumerate(self._tiers):
                if lacking and await tier.wait_for_slot("fetch"):
                    lacking = await self._read(tier, lacking, self._tiers[:number])
            self._hole = min([self._hole, *(entry.start for entry in lacking)])
            self._pending.remove(min(entry.start for entry in batch))

    async def _read(self, tier: Tier, batch: list[Entry], above: Sequence[Tier]) -> list[Entry]:
        """Return what this tier did not bring."""
        with tier.slot("fetch", self._ticket) as slot:
            buffers = places(slot, batch)
            if (sizes := await tier.call("fetch", partial(_read, batch, buffers), slot)) is None:
                return batch
            unpack = partial(_unpack, batch, buffers, sizes)
            found, flaws = await self._copy(self._stock.scattering, slot, unpack)
            self._account(tier, batch, found, flaws)
            for higher in above if found else ():
                await self._promote(higher, found)
        arrived = {entry.name for entry, _ in found}
        return [entry for entry in batch if entry.name not in arrived]

    def _account(
        self, tier: Tier, batch: list[Entry], found: _Found, flaws: dict[str, Exception]
    ) -> None:
        size = sum(entry.size - entries.HEADER_BYTES for entry, _ in found)
        self.moved += size
        self._used[tier] += (entry.name for entry, _ in found)
        missed = len(batch) - len(found) - len(flaws)
        tier.counts.update(hits=len(found), misses=missed, damaged=len(flaws), fetched_bytes=size)
        for name, flaw in flaws.items():
            tier.warn("entry_unreadable", request=self._ticket.key, entry=name, cause=str(flaw))
        if flaws and tier.settings.publish:  # or no publish would ever replace them
            tier.call("publish", lambda store: store.delete(list(flaws)))

    async def _promote(self, tier: Tier, found: _Found) -> None:
        """Give a higher tier what it lacked, if it has a slot to spare."""
        if not tier.lanes["publish"].slots.value or not await tier.wait_for_slot("publish"):
            return
        batch = [entry for entry, _ in found]
        with tier.slot("publish", self._ticket) as slot:
            buffers = places(slot, batch)

            def copy() -> None:
                for buffer, (_, source) in zip(buffers, found, strict=True):
                    np.copyto(buffer, source)

            await self._copy(self._stock.scattering, slot, copy)
            write(tier, slot, batch, buffers)
            self._used[tier] += (entry.name for entry in batch)


async def _read(batch: list[Entry], buffers: list[Bytes], store: Store) -> list[int | None]:
    sizes = await store.read([entry.name for entry in batch], [each.data for each in buffers])
    if len(sizes) != len(batch):
        raise RuntimeError(f"it answered for {len(sizes)} of {len(batch)} names")
    return sizes


def _unpack(
    batch: list[Entry], buffers: list[Bytes], sizes: list[int | None]
) -> tuple[_Found, dict[str, Exception]]:
    found, flaws = [], dict[str, Exception]()
    for entry, buffer, size in zip(batch, buffers, sizes, strict=True):
        if size is not None:
            try:
                entries.check(buffer.data, size, entry.name)
            except entries.DamagedError as flaw:
                flaws[entry.name] = flaw
            else:
                entry.pack(buffer, entry.page, False)
                found.append((entry, buffer))
    return found, flaws
