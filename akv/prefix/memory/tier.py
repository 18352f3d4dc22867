"""A runtime's memory tier: starting it, finding a prefix in it, and keeping pages for a reader."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import anyio
import numpy as np

from akv.cache.internals import CacheInternals
from akv.cache.keepalive import KeepAlive
from akv.cache.layout import NO_PAGE, Ints
from akv.copy.pages import page_copier_for
from akv.errors import ConfigError, error_text
from akv.prefix.catalog import PageNames, families_of
from akv.prefix.memory.arena import TierMemory
from akv.prefix.memory.index import PageIndex
from akv.prefix.memory.layout import arrange, shares_of
from akv.prefix.tier import BaseTier
from akv.settings import StoreSettings

_PUBLISHING = 2  # at once; in a burst, the later ones then find the pages that they share

GroupStops = Mapping[int, Sequence[range]]
"""Some pages of each group, in rising order. A page is given by the token at which it stops."""


class Located(NamedTuple):
    """Some pages of one group: where each stops, and the tier's page for it or `NO_PAGE`."""

    group: int
    stops: Ints
    kept: Ints

    def where(self, chosen: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]) -> "Located":
        return Located(self.group, self.stops[chosen], self.kept[chosen])


class MemoryTier(BaseTier):
    """The pages that one rank keeps in host memory. Only the loop calls it.

    Attributes:
        cache: The tier as a cache of its own, from which peers are served.
        families: How each group's pages divide a prompt.
    """

    def __init__(self, settings: StoreSettings, name: str, max_bytes: int) -> None:
        super().__init__(settings, name)
        self.max_bytes = max_bytes
        self.publishing = anyio.Semaphore(_PUBLISHING, fast_acquire=True)
        self._arena: TierMemory | None = None
        self._indexes: dict[int, PageIndex] = {}  # by group

    def plan(self, engine: CacheInternals) -> None:
        """Divide the tier among the cache's groups, or raise `ValueError` if it is too small."""
        self._engine, self._shares = engine, shares_of(engine, self.max_bytes)
        self.families = families_of(engine.layout)

    async def start(self) -> None:
        size, device = sum(each.pages * each.pitch for each in self._shares), self._engine.device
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
            await anyio.to_thread.run_sync(arena.free)
        except (RuntimeError, MemoryError):  # no thread could be started
            arena.free()
        self._keepalive.release()

    @property
    def stored_bytes(self) -> int:
        return sum(len(self.names(group)) * self.page_bytes(group) for group in self._indexes)

    def page_bytes(self, group: int) -> int:
        return self._engine.layout.groups[group].page_bytes

    def names(self, group: int) -> Mapping[bytes, int]:
        return self._indexes[group].named[group]

    def reported(self) -> dict[int, list[bytes]]:
        return {group: list(self.names(group)) for group in self._indexes}

    def longest(self, names: PageNames, step: int) -> int:
        """Return the longest prefix of `names` that the tier can serve, as a multiple of `step`."""
        tokens, partial = names.tokens, []
        for group, family in enumerate(self.families):
            if size := family.whole and family.page_tokens:
                wanted = names.at(np.arange(size, tokens + 1, size))
                tokens = size * len(list(takewhile(self.names(group).__contains__, wanted)))
            else:
                partial.append(group)
        # No prefix that reaches a missing page of a window or a state can do without that page.
        while (tokens := tokens - tokens % step) and partial:
            if not (missing := max(self._last_missing(names, each, tokens) for each in partial)):
                break
            tokens = missing - 1
        return tokens

    def stops(self, have: int, tokens: int, history: int) -> GroupStops:
        return {n: each.stops(have, tokens, history) for n, each in enumerate(self.families)}

    def could_hold(self, stops: GroupStops) -> bool:
        """Whether these pages would fit if the tier had no others."""
        return all(
            sum(len(some) for group in share.groups for some in stops[group]) <= share.pages
            for share in self._shares
        )

    def locate(self, names: PageNames, stops: GroupStops) -> list[Located]:
        located = []
        for group, ranges in stops.items():
            listed = np.concatenate(
                [np.zeros(0, np.int64), *(np.arange(r.start, r.stop, r.step) for r in ranges)]
            )
            located.append(
                Located(group, listed, self._indexes[group].find(group, names.at(listed)))
            )
        return located

    def pin(self, located: Sequence[Located]) -> "PinnedPages":
        """Keep those of these pages that exist from reuse, until their last holder lets go."""
        pinned = PinnedPages(self._indexes)
        for each in located:
            pinned.add(found := each.where(each.kept != NO_PAGE))
            self._indexes[each.group].pin(found.kept)
        pinned.touch()
        return pinned

    def take(self, group: int, stops: Ints, into: "PinnedPages") -> Located:
        """Find room for as many of these pages as there is room for, evicting if need be."""
        kept = self._indexes[group].take(len(stops))
        into.add(taken := Located(group, stops[: len(kept)], kept))
        return taken

    def add(self, names: PageNames, filled: Located) -> int:
        """Name pages from `take` that have been filled, and return how many bytes that adds."""
        group, stops, kept = filled
        added = self._indexes[group].add(group, names.at(stops), kept)
        self.counts["published_bytes"] += (size := len(added) * self.page_bytes(group))
        self.events.emit("stored", self.name, group, added)
        return size

    def remove(self, group: int, names: Sequence[bytes]) -> int:
        """Remove the pages that have these names, and return how many there were."""
        removed = self._indexes[group].remove(group, names)
        self.events.emit("removed", self.name, group, removed)
        return len(removed)

    def _last_missing(self, names: PageNames, group: int, tokens: int) -> int:
        """Return where the last missing page of a prefix of `tokens` stops, or 0 if none is."""
        named = self.names(group)
        stops = (
            stop
            for some in self.families[group].stops(0, tokens, tokens)[::-1]
            for stop in some[::-1]
        )
        return next((stop for stop in stops if names.of(stop) not in named), 0)

    def _evicted(self, group: int, names: list[bytes]) -> None:
        self.counts["evicted_bytes"] += len(names) * self.page_bytes(group)
        self.events.emit("removed", self.name, group, names)


class PinnedPages:
    """Pages of the tier that a fetch, a publish or a send uses. They stay until all have let go.

    Whoever pins them is the first holder, and each copy that touches them is another.
    """

    def __init__(self, indexes: Mapping[int, PageIndex]) -> None:
        self._indexes, self._holders = indexes, 1
        self._pages: dict[PageIndex, list[Located]] = {}

    def add(self, located: Located) -> None:
        self._pages.setdefault(self._indexes[located.group], []).append(located)

    def touch(self) -> None:
        """Mark the pages as used, the head last, since a prefix is of no use without its head."""
        for index, some in self._pages.items():
            stops = np.concatenate([each.stops for each in some])
            kept = np.concatenate([each.kept for each in some])
            index.touch(kept[np.argsort(stops, kind="stable")[::-1]])

    def keep(self) -> None:
        self._holders += 1

    def let_go(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.touch()  # again, so that the head also outlasts the pages that were added
            for index, some in self._pages.items():
                for each in some:
                    index.unpin(each.kept)
