"""Searching the shared stores for a prefix, in a few round trips however long the prompt is."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from akv.backends import Store
from akv.prefix.catalog import Catalog, EntryFamily, EntryNames
from akv.prefix.pacing import LoopBudget, QueuePosition
from akv.prefix.prompt import Prompt
from akv.prefix.tier import Direction, Tier

_LEAST_PROBES = 16  # boundaries in one round
_PARTIAL_ROUNDS = 6
_NAMED_AT_ONCE, _ASKED_AT_ONCE = 256, 16384

_Page = tuple[EntryFamily, int]


@dataclass
class _SharedLookup:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    answer: int | None = None


class StoreSearches:
    """Runs a few searches at once, and makes the rest wait in order.

    Equal lookups share a search only if it has not begun, so each sees all that was stored before
    it was called.
    """

    def __init__(self, catalog: Catalog, tiers: Sequence[Tier], budget: LoopBudget) -> None:
        self._catalog, self._tiers, self._budget = catalog, tiers, budget
        self._waiting = WeakValueDictionary[str, _SharedLookup]()

    async def longest(self, prompt: Prompt, tokens: int) -> int:
        if not self._tiers:
            return 0
        await self._budget.turn()
        key = prompt.fingerprint(tokens + self._catalog.lookahead)
        question = self._waiting.setdefault(key, _SharedLookup())
        async with question.lock:  # if one caller is cancelled, the next searches
            if question.answer is None:
                with QueuePosition([tier.searching for tier in self._tiers]) as position:
                    await position.reach(0)
                    self._waiting.pop(key, None)
                    question.answer = await self._search(prompt, tokens, position)
            return question.answer

    async def _search(self, prompt: Prompt, tokens: int, position: QueuePosition) -> int:
        if not (tiers := {n: tier for n, tier in enumerate(self._tiers) if tier.serves("fetch")}):
            await self._budget.turn()
            return 0
        names = await EntryNames.of(self._catalog, prompt, 0, tokens, self._budget)
        search = _Search(self._catalog, tiers, names, self._budget, position)
        return await search.restorable(await search.leading(tokens))


async def present(tier: Tier, direction: Direction, names: list[str]) -> NDArray[np.bool_] | None:
    """Say which of `names` a store has, or nothing if it fails."""
    size = tier.store.batch
    asks = (partial(_has, names[start : start + size]) for start in range(0, len(names), size))
    answers = await asyncio.gather(*(tier.ask(direction, ask) for ask in asks))
    if any(answer is None for answer in answers):
        return None
    return np.concatenate([np.zeros(0, np.bool_), *answers])


async def _has(names: list[str], store: Store) -> NDArray[np.bool_]:
    return np.frombuffer(bytes(await store.has(names)), np.bool_).reshape(len(names))


class _Search:
    def __init__(
        self,
        catalog: Catalog,
        tiers: dict[int, Tier],
        names: EntryNames,
        budget: LoopBudget,
        position: QueuePosition,
    ) -> None:
        self._position = position
        self._step, self._tiers, self._names, self._budget = catalog.step, tiers, names, budget
        self._whole = [family for family in catalog.families if family.whole]
        self._partial = [family for family in catalog.families if not family.whole]
        self._most_names = min(tier.store.batch for tier in tiers.values())

    async def leading(self, tokens: int) -> int:
        """Find where the stored full-attention pages end. A long prompt is sampled in rounds."""
        step, low, high = self._step, 0, tokens
        sizes = [(family, family.page_tokens or step) for family in self._whole]
        width = sum(family.slices * step // size for family, size in sizes)
        while low < high and sizes:
            count = (high - low) // step
            stride = step * -(-count // max(_LEAST_PROBES, self._most_names // width))
            probes = range(high, low, -stride)[::-1]
            missing = await self._first_missing(
                (family, stop)
                for probe in probes
                for family, size in sizes
                for stop in range(probe, probe - step, -size)
            )
            if missing is None:
                break
            first = missing[1] + -missing[1] % step
            low, high = max(low, first - stride), first - step
        return high

    async def restorable(self, tokens: int) -> int:
        """Find the longest prefix up to `tokens` whose windows and state are stored too."""
        if not self._partial:
            return tokens
        boundaries, rounds = range(tokens, 0, -self._step), _PARTIAL_ROUNDS
        size = max(_LEAST_PROBES, min(self._most_names, 4096) // (2 * len(self._partial)))
        holes: set[_Page] = set()
        while boundaries and rounds > 1:
            some, boundaries, rounds = boundaries[:size], boundaries[size:], rounds - 1
            ends = (page for boundary in some for page in self._ends(boundary))
            unlikely = set(await self._lacking(*await self._name(ends, every_slice=False)))
            for boundary in some:
                await self._budget.turn()
                if rounds <= 0 or not unlikely.isdisjoint(self._ends(boundary)):
                    continue
                needs = self._needs(boundary)
                if any(
                    stop in stops for f, stops in needs for family, stop in holes if f is family
                ):
                    continue
                rounds -= 1
                pages = ((family, stop) for family, stops in needs for stop in stops)
                if (missing := await self._first_missing(pages)) is None:
                    return boundary
                holes.add(missing)
        return 0

    def _needs(self, boundary: int) -> list[tuple[EntryFamily, range]]:
        return [(f, stops) for f in self._partial for stops in f.stops(0, boundary, boundary)]

    def _ends(self, boundary: int) -> set[_Page]:
        return {(f, stops[end]) for f, stops in self._needs(boundary) for end in (0, -1)}

    async def _first_missing(self, pages: Iterator[_Page]) -> _Page | None:
        """Return the first of these pages that the stores do not have whole."""
        while (named := await self._name(pages, most=_ASKED_AT_ONCE))[0]:
            if lacking := await self._lacking(*named):
                return lacking[0]
        return None

    async def _name(
        self, pages: Iterable[_Page], *, most: float = math.inf, every_slice: bool = True
    ) -> tuple[list[str], list[_Page]]:
        """Return the names of entries, until there are `most`, and the page of each."""
        names, owners = list[str](), list[_Page]()
        for page in pages:
            slices = range(page[0].slices if every_slice else 1)
            if len(names) % _NAMED_AT_ONCE < len(slices):
                await self._budget.turn()
            names += self._names.of_page(*page, slices)
            owners += [page] * len(slices)
            if len(names) >= most:
                break
        return names, owners

    async def _lacking(self, names: list[str], owners: list[_Page]) -> list[_Page]:
        for number, tier in self._tiers.items():
            if not names:
                break
            await self._position.reach(number)
            if (found := await present(tier, "fetch", names)) is not None:
                await self._budget.turn()
                lacks = (~found).tolist()
                names, owners = list(compress(names, lacks)), list(compress(owners, lacks))
        return owners
