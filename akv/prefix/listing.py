"""Listing the entries that hold a prompt's pages on this rank, and marking them as used."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat

from akv.backends import Store
from akv.cache.layout import NO_PAGE, Tables
from akv.prefix.batches import StoreEntry
from akv.prefix.catalog import Catalog, EntryFamily, EntryNames, PageNames
from akv.prefix.pacing import LoopBudget
from akv.prefix.prompt import Prompt
from akv.prefix.slices import RankSlices
from akv.prefix.tier import Tier

ENTRIES_AT_ONCE = 256
"""Naming this many is one piece of work for the loop."""

_TOUCHED_AT_ONCE = 4096

Stops = tuple[tuple[range, ...], ...]
"""Some pages of each family, in rising order. A page is given by the token at which it stops."""


@dataclass
class EntryLister:
    """Lists the entries of one fetch or one publish.

    Attributes:
        every_page: A fetch needs every page. In a publish, ranks with the same bytes take turns.
    """

    catalog: Catalog
    slices: Sequence[RankSlices]
    budget: LoopBudget
    prompt: Prompt
    tables: Tables
    every_page: bool

    async def names(self, start: int, tokens: int) -> EntryNames:
        return await EntryNames.of(self.catalog, self.prompt, start, tokens, self.budget)

    async def page_names(self, tokens: int) -> PageNames:
        return await PageNames.of(self.catalog, self.prompt, tokens, self.budget)

    def stops(self, of: Callable[[EntryFamily], list[range]]) -> Stops:
        return tuple(tuple(of(own.family)) for own in self.slices)

    def touch_later(self, tier: Tier, stops: Stops) -> None:
        if tier.settings.publish and any(stops):
            last = max(each[-1] for each in chain(*stops))
            key = self.prompt.fingerprint(last + self.catalog.lookahead), stops, self.every_page
            tier.later(key, partial(self.touch, tier, stops))

    async def report(self, tier: Tier, stops: Stops) -> None:
        """Report pages as stored, also those that another rank with the same bytes has written."""
        if tier.events.watchers and any(stops):
            entries = self.entries(await self._names_of(stops), stops, every_page=True)
            while some := list(islice(entries, ENTRIES_AT_ONCE)):
                tier.report(some)
                await self.budget.turn()

    async def _names_of(self, stops: Stops) -> EntryNames:
        ranges = list(chain(*stops))
        return await self.names(min(r[0] for r in ranges) - 1, max(r[-1] for r in ranges))

    async def touch(self, tier: Tier, stops: Stops) -> None:
        """Mark entries as used, the head last, since a prefix is of no use without its head."""
        names = await self._names_of(stops)
        entries, some = self.entries(names, stops, backwards=True), list[str]()
        while tier.serves("publish"):
            await self.budget.turn()
            some += (more := [entry.name for entry in islice(entries, ENTRIES_AT_ONCE)])
            last = len(more) < ENTRIES_AT_ONCE
            if some and (last or len(some) >= _TOUCHED_AT_ONCE):
                await tier.ask("publish", partial(_touch, some))
                some = []
            if last:
                return

    def entries(
        self, names: EntryNames, stops: Stops, *, backwards: bool = False, every_page: bool = False
    ) -> Iterator[StoreEntry]:
        """Yield the entries of these pages, in the order of their tokens."""
        way = -1 if backwards else 1
        each = (
            zip(chain(*(some[::way] for some in ranges[::way])), repeat(number))
            for number, ranges in enumerate(stops)
        )
        for stop, number in heapq.merge(*each, reverse=backwards):
            own = self.slices[number]
            size = own.family.page_tokens
            position = stop // size - 1 if size else 0
            start, table = position * size if size else stop - 1, self.tables[own.group]
            page = table[position] if len(table) else NO_PAGE  # then only its name is wanted
            named = names.of_page(own.family, stop, own.slices)
            owner = own.group, names.page_name(stop)
            for name, payload, (place, count) in zip(
                named[::way], own.payloads[::way], own.replicas[::way], strict=True
            ):
                if self.every_page or every_page or position % count == place:
                    yield StoreEntry(name, start, int(page), own.family.entry_bytes, payload, owner)


async def _touch(names: list[str], store: Store) -> None:
    await store.touch(names)
