"""How many leading tokens the stores can serve, in a few round trips however long the prompt."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress

import anyio.lowlevel
import numpy as np
from numpy.typing import NDArray

from akv.backends import Store
from akv.prefix.catalog import Catalog, Family, Names
from akv.prefix.prompt import Prompt
from akv.prefix.tier import Direction, Tier

_LEAST_PROBES = 16  # boundaries in one round
_PARTIAL_ROUNDS = 6
_NAMES_PER_TURN = 1024

_Page = tuple[Family, int]


async def lookup(catalog: Catalog, tiers: Sequence[Tier], prompt: Prompt, tokens: int) -> int:
    tiers = [tier for tier in tiers if tier.serves("fetch")]
    if not tiers or not prompt._named:
        return 0
    search = _Search(catalog, tiers, await Names.of(catalog, prompt, tokens))
    return await search.restorable(await search.leading(tokens - tokens % catalog.step))


async def present(tier: Tier, direction: Direction, names: list[str]) -> NDArray[np.bool_] | None:
    """Ask for all `names` at once."""
    size = tier.store.batch
    asks = (partial(_has, names[start : start + size]) for start in range(0, len(names), size))
    answers = await asyncio.gather(*(tier.call(direction, ask) for ask in asks))
    if any(answer is None for answer in answers):
        return None
    return np.concatenate([np.zeros(0, np.bool_), *answers])


async def _has(names: list[str], store: Store) -> NDArray[np.bool_]:
    return np.frombuffer(bytes(await store.has(names)), np.bool_).reshape(len(names))


class _Search:
    def __init__(self, catalog: Catalog, tiers: Sequence[Tier], names: Names) -> None:
        self._step, self._tiers, self._names = catalog.step, tiers, names
        self._whole = [family for family in catalog.families if family.whole]
        self._partial = [family for family in catalog.families if not family.whole]
        self._budget = min(tier.store.batch for tier in tiers)

    async def leading(self, tokens: int) -> int:
        """Find where full attention ends. Where a round cannot ask for every page, it samples."""
        step, low, high = self._step, 0, tokens
        sizes = [(family, family.page_tokens or step) for family in self._whole]
        width = sum(family.slices * step // size for family, size in sizes)
        while low < high and sizes:
            count = (high - low) // step
            stride = step * -(-count // max(_LEAST_PROBES, self._budget // width))
            probes = range(high, low, -stride)[::-1]
            missing = await self._missing(
                (family, stop)
                for probe in probes
                for family, size in sizes
                for stop in range(probe, probe - step, -size)
            )
            if not missing:
                break
            first = min(stop + -stop % step for _, stop in missing)
            low, high = max(low, first - stride), first - step
        return high

    async def restorable(self, tokens: int) -> int:
        """Find the last boundary up to `tokens` that has its live windows and its state."""
        if not self._partial:
            return tokens
        boundaries, rounds = range(tokens, 0, -self._step), _PARTIAL_ROUNDS
        size = max(_LEAST_PROBES, min(self._budget, 4096) // (2 * len(self._partial)))
        holes: set[_Page] = set()
        while boundaries and rounds > 1:
            some, boundaries, rounds = boundaries[:size], boundaries[size:], rounds - 1
            ends = (page for boundary in some for page in self._ends(boundary))
            unlikely = await self._missing(ends, every_slice=False)
            for boundary in some:
                await anyio.lowlevel.checkpoint()
                if rounds <= 0 or not unlikely.isdisjoint(self._ends(boundary)):
                    continue
                needs = self._needs(boundary)
                if any(
                    stop in stops for f, stops in needs for family, stop in holes if f is family
                ):
                    continue
                rounds -= 1
                missing = await self._missing((f, stop) for f, stops in needs for stop in stops)
                if not missing:
                    return boundary
                holes |= {min(missing, key=lambda page: page[1])}
        return 0

    def _needs(self, boundary: int) -> list[tuple[Family, range]]:
        return [(f, stops) for f in self._partial for stops in f.stops(0, boundary, boundary)]

    def _ends(self, boundary: int) -> set[_Page]:
        return {(f, stops[end]) for f, stops in self._needs(boundary) for end in (0, -1)}

    async def _missing(self, pages: Iterable[_Page], *, every_slice: bool = True) -> set[_Page]:
        asked, counts, names = list[_Page](), list[int](), list[str]()
        for family, stop in pages:
            slices = range(family.slices if every_slice else 1)
            asked.append((family, stop))
            counts.append(len(slices))
            names += self._names.of_page(family, stop, slices)
            if len(names) % _NAMES_PER_TURN < len(slices) or not len(asked) % 128:
                await anyio.lowlevel.checkpoint()
        lacking = np.arange(len(names))
        for tier in self._tiers:
            if (found := await present(tier, "fetch", names)) is not None:
                lacking, names = lacking[~found], list(compress(names, (~found).tolist()))
        owners = np.unique(np.repeat(np.arange(len(asked)), counts)[lacking])
        return {asked[owner] for owner in owners.tolist()}
