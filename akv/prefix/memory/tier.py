"""A runtime's memory tier: starting it, finding a prefix in it, and keeping pages for a reader."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import anyio
import numpy as np
from numpy.typing import NDArray

from akv.cache.internals import CacheInternals
from akv.cache.keepalive import KeepAlive
from akv.cache.layout import NO_PAGE, Ints
from akv.copy.pages import page_copier_for
from akv.errors import ConfigError, error_text
from akv.log import log
from akv.prefix.catalog import PageNames, families_of
from akv.prefix.memory.arena import TierMemory
from akv.prefix.memory.index import PageIndex
from akv.prefix.memory.layout import arrange, shares_of, size_of
from akv.prefix.pacing import LoopBudget
from akv.prefix.tier import BaseTier
from akv.settings import StoreSettings

_AT_ONCE = 1024  # pages that are one piece of work for the loop
_NONE = np.zeros(0, np.int64)

GroupStops = Mapping[int, Sequence[range]]
"""Some pages of each group, in rising order. A page is given by the token at which it stops."""


class Located(NamedTuple):
    """Some pages of one group: where each stops, and the tier's page for it or `NO_PAGE`."""

    group: int
    stops: Ints
    tier_pages: Ints

    def where(self, chosen: NDArray[np.bool_]) -> "Located":
        return Located(self.group, self.stops[chosen], self.tier_pages[chosen])


class MemoryTier(BaseTier):
    """The pages that one rank keeps in host memory. Only the loop calls it.

    Attributes:
        cache: The tier as a cache of its own, from which peers are served.
        families: How each group's pages divide a prompt.
        saving: One job adds pages at a time, so that a burst copies a shared prefix only once.
        budget: Paces the work on the loop, which grows with a prompt's length.
    """

    def __init__(self, settings: StoreSettings, name: str, max_bytes: int) -> None:
        super().__init__(settings, name)
        self.max_bytes = max_bytes
        self.saving = anyio.Semaphore(1, fast_acquire=True)
        self.budget = LoopBudget()
        self._arena: TierMemory | None = None
        self._indexes: dict[int, PageIndex] = {}  # by group

    def plan(self, engine: CacheInternals) -> None:
        """Divide the tier among the cache's groups, or raise `ValueError` if it is too small."""
        self._engine, self._shares = engine, shares_of(engine, self.max_bytes)
        self.families = families_of(engine.layout)

    async def start(self) -> None:
        size, device = size_of(self._engine, self._shares), self._engine.device
        try:
            self._arena = arena = await anyio.to_thread.run_sync(TierMemory, size, device)
        except Exception as error:
            cause = error_text(error)
            raise ConfigError(f"the store {self.name!r} did not start: {cause}") from error
        self._keepalive = KeepAlive(arena)
        self.cache, self.parts = arrange(self._engine, self._shares, arena)
        self.copy = page_copier_for(device)
        for share in self._shares:
            index = PageIndex(share.pages, share.groups, self._evicted)
            self._indexes |= dict.fromkeys(share.groups, index)

    async def close(self, *, in_doubt: bool) -> None:
        """Give the memory back, unless a copy or a peer's write may still read it."""
        self.stopped = True
        if (arena := self._arena) is None:
            return
        for group, index in self._indexes.items():
            self.events.emit("removed", self.name, group, list(index.named[group]))
            index.named[group] = {}
        self._arena = None
        if in_doubt:
            self._keepalive.keep_for_good()
            return
        try:
            failure = await anyio.to_thread.run_sync(arena.free)
        except (RuntimeError, MemoryError):  # no thread could be started
            failure = arena.free()
        if failure is None:
            self._keepalive.release()
        else:
            log("error", "store_not_closed", store=self.name, cause=failure)

    @property
    def stored_bytes(self) -> int:
        return sum(len(self.names(group)) * self.page_bytes(group) for group in self._indexes)

    def page_bytes(self, group: int) -> int:
        return self._engine.layout.groups[group].page_bytes

    def names(self, group: int) -> Mapping[bytes, int]:
        return self._indexes[group].named[group]

    def reported(self) -> dict[int, list[bytes]]:
        return {group: list(self.names(group)) for group in self._indexes}

    async def longest(self, names: PageNames, step: int) -> int:
        """Return the longest prefix of `names` that the tier can serve, as a multiple of `step`."""
        tokens = names.tokens
        for group, family in enumerate(self.families):
            if family.whole:
                tokens = await self._leading(names.up_to(tokens), group)
        windowed = [group for group, family in enumerate(self.families) if not family.whole]
        while tokens := tokens - tokens % step:
            missing = max((self._last_missing(names, n, tokens) for n in windowed), default=0)
            if not missing:
                break
            tokens = missing - 1  # every longer prefix that is left would need that page too
            await self.budget.turn()
        return tokens

    def stops(self, have: int, tokens: int, history: int) -> GroupStops:
        return {n: each.stops(have, tokens, history) for n, each in enumerate(self.families)}

    def could_hold(self, stops: GroupStops) -> bool:
        """Whether these pages would fit if the tier had no others."""
        return all(
            sum(len(some) for group in share.groups for some in stops.get(group, ())) <= share.pages
            for share in self._shares
        )

    @contextmanager
    def pinning(self) -> Iterator["PinnedPages"]:
        """Hold the pages that the body pins. A copy or a send may `keep` them for longer."""
        pinned = PinnedPages(self._indexes, self.budget)
        try:
            yield pinned
        finally:
            pinned.let_go()

    async def find(self, names: PageNames, stops: GroupStops, into: "PinnedPages") -> list[Located]:
        """Say where the tier has each of these pages, and pin those that it has."""
        located = []
        for group, ranges in stops.items():
            index, parts = self._indexes[group], [_NONE]
            listed = np.concatenate([_NONE, *(np.arange(r.start, r.stop, r.step) for r in ranges)])
            for some in _in_pieces(listed):
                await self.budget.turn()
                parts.append(index.find(group, names.at(some)))
                found = Located(group, some, parts[-1]).where(parts[-1] != NO_PAGE)
                index.pin(found.tier_pages)
                into.add(found)
            located.append(Located(group, listed, np.concatenate(parts)))
        return located

    def take(self, group: int, stops: Ints, into: "PinnedPages") -> Located:
        """Find room for as many of these pages as there is room for, evicting if need be."""
        tier_pages = self._indexes[group].take(len(stops))
        into.add(taken := Located(group, stops[: len(tier_pages)], tier_pages))
        return taken

    def add(self, names: PageNames, filled: Located) -> int:
        """Name pages from `take` that have been filled, and return how many bytes that adds."""
        group, stops, tier_pages = filled
        added = self._indexes[group].add(group, names.at(stops), tier_pages)
        self.counts["published_bytes"] += (size := len(added) * self.page_bytes(group))
        self.events.emit("stored", self.name, group, added)
        return size

    def remove(self, group: int, names: Sequence[bytes]) -> int:
        """Remove the pages that have these names, and return how many there were."""
        removed = self._indexes[group].remove(group, names)
        self.events.emit("removed", self.name, group, removed)
        return len(removed)

    async def _leading(self, names: PageNames, group: int) -> int:
        size, count = self.families[group].page_tokens or 1, 0
        for stops in _in_pieces(np.arange(size, names.tokens + 1, size)):
            await self.budget.turn()
            found = len(list(takewhile(self.names(group).__contains__, names.at(stops))))
            count += found
            if found < len(stops):
                break
        return count * size

    def _last_missing(self, names: PageNames, group: int, tokens: int) -> int:
        """Return where the last missing page of a prefix of `tokens` stops, or 0 if none is."""
        named = self.names(group)
        stops = (
            stop
            for some in self.families[group].stops(0, tokens, tokens)[::-1]
            for stop in some[::-1]
        )
        return next((stop for stop in stops if names.one(stop) not in named), 0)

    def _evicted(self, group: int, names: list[bytes]) -> None:
        self.counts["evicted_bytes"] += len(names) * self.page_bytes(group)
        self.events.emit("removed", self.name, group, names)


class PinnedPages:
    """Pages of the tier that a fetch, a publish or a send uses. They stay until all have let go.

    Whoever pins them is the first holder, and each copy that touches them is another.
    """

    def __init__(self, indexes: Mapping[int, PageIndex], budget: LoopBudget) -> None:
        self._indexes, self._budget, self._holders = indexes, budget, 1
        self._pages: dict[PageIndex, list[Located]] = {}

    def add(self, located: Located) -> None:
        self._pages.setdefault(self._indexes[located.group], []).append(located)

    def keep(self) -> None:
        self._holders += 1

    def let_go(self) -> None:
        """The last holder unpins the pages, the head last, so that it is also evicted last."""
        self._holders -= 1
        if self._holders:
            return
        for index, some in self._pages.items():
            stops = np.concatenate([each.stops for each in some])
            tier_pages = np.concatenate([each.tier_pages for each in some])
            for piece in _in_pieces(tier_pages[np.argsort(stops, kind="stable")[::-1]]):
                self._budget.soon(partial(index.unpin, piece))


def _in_pieces(numbers: Ints) -> Iterator[Ints]:
    return (numbers[start : start + _AT_ONCE] for start in range(0, len(numbers), _AT_ONCE))
