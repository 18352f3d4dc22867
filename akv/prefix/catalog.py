"""Which entries make up a prefix on all the ranks of an engine, and what they are called."""

import hashlib
import math
from collections.abc import Sequence
from itertools import chain, islice
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from akv.cache.layout import Ints, Layout, Span, stale_tokens, without
from akv.prefix.entries import VERSION
from akv.prefix.pacing import LoopBudget
from akv.prefix.prompt import Prompt, page_name

_STATE_STEP = 16  # the step of a model that has only recurrent state
_STOPS_AT_ONCE, _TOKENS_AT_ONCE = 256, 32768  # that are hashed
_DIGEST, PAGE_NAME_BYTES = 64, 32
_NAME = np.dtype(f"V{PAGE_NAME_BYTES}")


class EntryFamily(Struct, frozen=True, array_like=True):
    """Buffers that are stored together. Each of their pages has one entry for each slice.

    A page is identified by its *stop*, which is the number of tokens up to its end.
    """

    layout: str  # describes an entry's bytes, and the group that they are of
    slices: int
    page_tokens: int | None  # none for state
    window: int | None
    sinks: int
    entry_bytes: int = 0

    @property
    def whole(self) -> bool:
        """Whether a prefix needs every one of its pages."""
        return self.page_tokens is not None and self.window is None

    def stale(self, history: int) -> Span | None:
        return stale_tokens(history, self.page_tokens, self.window, self.sinks)

    def stops(self, have: int, tokens: int, history: int) -> list[range]:
        """List complete pages in `[have, tokens)` that a window keeps after `history` tokens."""
        if (size := self.page_tokens) is None:
            return [range(tokens, tokens + 1)] if have < tokens else []
        spans = without((have - have % size, tokens), self.stale(history))
        return [stops for start, stop in spans if (stops := range(start + size, stop + 1, size))]


def families_of(layout: Layout) -> list[EntryFamily]:
    """Describe how each group divides a prompt. That is all that a memory tier or a peer needs."""
    return [EntryFamily("", 1, g.page_tokens, g.window, g.sinks) for g in layout.groups]


class Catalog(Struct, frozen=True):
    """All that a process needs to name an engine's entries, even if it has no cache."""

    digest: str  # of the meaning
    families: Sequence[EntryFamily]
    lookahead: int  # a page is named by so many tokens past its end
    ranks: Annotated[tuple[str, ...], Meta(min_length=1)]  # their addresses

    @property
    def unit(self) -> int:
        """Every page ends at a multiple of this many tokens."""
        return math.gcd(*(family.page_tokens or self.step for family in self.families))

    @property
    def whole(self) -> bool:
        """Whether every group has full attention, so that any part of a prefix is a prefix."""
        return all(family.whole for family in self.families)

    def nameable(self, prompt: Prompt, tokens: int) -> int:
        """Return how many of the first `tokens` have all that their names depend on in `prompt`."""
        return max(0, min(tokens, len(prompt) - self.lookahead))

    @property
    def step(self) -> int:
        """Prefixes are multiples of this many tokens, so that a page of every group ends there."""
        sizes = [family.page_tokens for family in self.families if family.page_tokens]
        return math.lcm(*sizes) if sizes else _STATE_STEP

    def usable(self, have: int, target: int, arrived: int) -> int:
        """Return the longest usable prefix, when a fetch of `target` tokens stopped at `arrived`.

        Every rank computes the same function, so the smallest of their answers holds for all.
        """
        if arrived >= target:
            return target
        if any(family.page_tokens is None for family in self.families):
            return 0  # the state at `have` may have been overwritten too
        tokens, step = arrived, self.step
        while (tokens := tokens - tokens % step) > have:
            reach = min(_reach(family, have, target, tokens) for family in self.families)
            if reach == tokens:
                return tokens
            tokens = reach
        return have


def _reach(family: EntryFamily, have: int, target: int, tokens: int) -> int:
    """Return `tokens` if that prefix needs no page that the fetch skipped, and otherwise less."""
    start, stop = family.stale(target) or (0, 0)
    start, stop = max(start, have), min(stop, tokens)
    skipped = start < stop and (family.stale(tokens) or (0, 0))[1] < stop
    return start if skipped else tokens


def _stops_at_once(unit: int) -> int:
    return max(1, min(_STOPS_AT_ONCE, _TOKENS_AT_ONCE // unit))


class PageNames(NamedTuple):
    """The names of a prompt's pages in a memory tier: one for every `unit` tokens, end to end."""

    packed: bytes
    unit: int

    @classmethod
    async def of(
        cls, catalog: Catalog, prompt: Prompt, tokens: int, budget: LoopBudget
    ) -> "PageNames":
        """Name the first `tokens` of a prompt, a little in each turn of the loop."""
        unit, parts = catalog.unit, []
        stops = range(unit + catalog.lookahead, tokens + catalog.lookahead + 1, unit)
        names = map(page_name, prompt.digests(stops))
        for _ in stops[:: (count := _stops_at_once(unit))]:
            await budget.turn()
            parts.append(b"".join(islice(names, count)))
        return cls(b"".join(parts), unit)

    @property
    def tokens(self) -> int:
        return len(self.packed) // PAGE_NAME_BYTES * self.unit

    def up_to(self, tokens: int) -> "PageNames":
        return PageNames(self.packed[: tokens // self.unit * PAGE_NAME_BYTES], self.unit)

    def one(self, stop: int) -> bytes:
        end = stop // self.unit * PAGE_NAME_BYTES
        return self.packed[end - PAGE_NAME_BYTES : end]

    def at(self, stops: Ints) -> list[bytes]:
        """Return the names of the pages that end at `stops`."""
        names: list[bytes] = np.frombuffer(self.packed, _NAME)[stops // self.unit - 1].tolist()
        return names


class EntryNames:
    """The names of the entries of one prompt's pages that end after `start` tokens."""

    def __init__(self, catalog: Catalog, start: int) -> None:
        self._unit = catalog.unit
        self._first = start - start % self._unit + self._unit
        self._count = _stops_at_once(self._unit)
        self._digests: list[bytes] = []  # `_count` in each, for the stops from the first on
        ahead = f" lookahead {catalog.lookahead}" if catalog.lookahead else ""
        self._roots = {
            family.layout: hashlib.sha256(
                f"akv entry {VERSION} {catalog.digest} {family.layout}{ahead}".encode()
            ).digest()
            for family in catalog.families
        }

    @classmethod
    async def of(
        cls, catalog: Catalog, prompt: Prompt, start: int, tokens: int, budget: LoopBudget
    ) -> "EntryNames":
        """Hash the prompt on the loop, a little at a time. A thread would keep the GIL longer."""
        names = cls(catalog, start)
        skipped = range(_TOKENS_AT_ONCE, names._first, _TOKENS_AT_ONCE)
        assert tokens == catalog.nameable(prompt, tokens)
        stops = range(names._first + catalog.lookahead, tokens + catalog.lookahead + 1, names._unit)
        digests = prompt.digests(chain(skipped, stops))
        for _ in skipped:
            await budget.turn()
            next(digests)
        for _ in stops[:: names._count]:
            await budget.turn()
            names._digests.append(b"".join(islice(digests, names._count)))
        return names

    def of_page(self, family: EntryFamily, stop: int, slices: range) -> list[str]:
        page = hashlib.sha256(self._roots[family.layout] + self._digest(stop)).hexdigest()
        return [f"{page}{number:02x}" for number in slices]

    def page_name(self, stop: int) -> bytes:
        return page_name(self._digest(stop))

    def _digest(self, stop: int) -> bytes:
        some, at = divmod((stop - self._first) // self._unit, self._count)
        digest = self._digests[some][at * _DIGEST : (at + 1) * _DIGEST]
        if some < 0 or not digest:  # or the page would get another's name
            raise IndexError(f"the page that ends at {stop} has not been hashed")
        return digest
