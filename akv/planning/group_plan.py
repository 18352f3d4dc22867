"""The planner: two layouts and a page table in, blocks out."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from akv.backends.blocks import Block
from akv.cache.layout import Ints, Layout, Span, Tables, without
from akv.planning.pattern import Box, BufferFamily, FamilyMember, Geometry, families_of, pattern_of
from akv.planning.units import Paging, common_units
from akv.ticket import MAX_COUNT

Side = Literal[0, 1]
SOURCE: Side = 0
DESTINATION: Side = 1

MAX_OFFSETS = 1 << 20
"""Bounds the description of one grant, and its message."""
_KEPT = 1024  # entries in each of a group plan's tables of what it has worked out
_KEPT_STEPS = 64  # a longer tile takes far longer to move than to compile

_K = TypeVar("_K")
_V = TypeVar("_V")


class BufferPair(NamedTuple):
    """One buffer: its number on each side, and the part of it that both have."""

    source: int
    destination: int
    box: Box


class Tile(NamedTuple):
    """Some units of some pairs of one group plan. A grant lists the tiles that it covers.

    Units are numbered among those that both sides have, which without token shards is all.
    """

    group: int
    first_pair: int
    stop_pair: int
    first_unit: int
    stop_unit: int

    @property
    def units(self) -> int:
        return self.stop_unit - self.first_unit


class _BlockTemplate(NamedTuple):
    """All of one block that does not depend on the page numbers."""

    entries: slice | Ints  # of the page table, one for each step
    stride: Ints  # of a page
    within: Ints  # where each step starts in its page
    pattern: Ints | None  # of a step's fragments, if it has several
    by_pattern: bool  # that axis is the outer one, so that consecutive pages stay neighbours
    bases: Ints
    width: int
    layers: list[int]


class GroupPlan:
    """The pairs that go from one group into one group, and whose units are paged alike.

    Both sides compile the same plan, so they break a tile into the same fragments in one order.
    A method that takes a tile and pages takes only the entries of a page table that hold the
    tile, as `pages` returns them.
    """

    def __init__(
        self, number: int, layouts: tuple[Layout, Layout], pairs: Sequence[BufferPair]
    ) -> None:
        self.number, self.pairs = number, pairs
        self.group_numbers = [
            side.group_numbers[n] for side, n in zip(layouts, pairs[0][:2], strict=True)
        ]
        self.layouts = [
            side.groups[home] for side, home in zip(layouts, self.group_numbers, strict=True)
        ]
        borders = [sorted(side.borders) for side in layouts]
        self._members: list[tuple[Geometry, FamilyMember]] = []
        for pair in pairs:
            ours, theirs = layouts[0].buffers[pair.source], layouts[1].buffers[pair.destination]
            group_numbers = (
                bisect_right(borders[0], ours.address),
                bisect_right(borders[1], theirs.address),
            )
            member = FamilyMember((ours.address, theirs.address), group_numbers, ours.layer)
            self._members.append((Geometry.of(ours, theirs, pair.box), member))
        self._layers = [member.layer for _, member in self._members]
        self._before = [0, *itertools.accumulate(each.unit_bytes for each, _ in self._members)]
        buffers = [side.buffers[n] for side, n in zip(layouts, pairs[0][:2], strict=True)]
        self._unit_tokens = self.layouts[SOURCE].unit_tokens(buffers[SOURCE]) or MAX_COUNT + 1
        self.pagings = list(map(Paging.of, self.layouts, buffers))
        self.common = common_units(*(buffer.shard for buffer in buffers))
        self._filled = [self.common.fill(buffer.shard) for buffer in buffers]
        self._stretches = list(map(self.common.stretch, self.pagings))
        self._windowed = any(group.window for group in self.layouts)
        self._kept: dict[tuple[int, int, int], list[BufferFamily]] = {}
        self._recipes: dict[tuple[Side, Tile], list[_BlockTemplate]] = {}

        # A step is the most units that are neighbours within one page on both sides.
        self._step = step = min(self._stretches)
        offsets = sum(_count(each, step) for each in {geometry for geometry, _ in self._members})
        # A grant also lists the pages between two steps, which other sources fill.
        rows, shard, _ = self.pagings[DESTINATION]
        listed = math.ceil(step * shard.fraction / self.common.fraction / rows)
        most = max(1, MAX_OFFSETS * step // max(offsets, listed))
        self._most_units = most - most % step or most

    def wanted(self, pairs: Span, start: int, stop: int, tokens: int) -> list[Tile]:
        """Return what the tokens `[start, stop)` complete of a request of `tokens`.

        What either side calls stale is left out. With other page sizes that differs, but it all
        lies between the sinks and the window.
        """
        if not self._windowed:
            first, last = self._units(start, tokens), self._units(stop, tokens)
            return [Tile(self.number, *pairs, first, last)] if first < last else []
        stale = [span for group in self.layouts if (span := group.stale(tokens))]
        gap = (min(first for first, _ in stale), max(last for _, last in stale)) if stale else None
        spans = [[self._units(end, tokens) for end in span] for span in without((start, stop), gap)]
        return [Tile(self.number, *pairs, *span) for span in spans if span[0] < span[1]]

    def round_up(self, tokens: int) -> int:
        """Return where the unit ends that has the last of the first `tokens`."""
        return tokens + -tokens % self._unit_tokens

    def of_layers(self, pairs: Span, first: int, last: int) -> Span:
        """Narrow `pairs` to those of the layers from `first` to `last`."""
        return bisect_left(self._layers, first, *pairs), bisect_right(self._layers, last, *pairs)

    def layers(self, tile: Tile) -> list[int]:
        return self._layers[tile.first_pair : tile.stop_pair]

    def layer_span(self, tile: Tile) -> tuple[int, int]:
        """Its lowest layer and its highest."""
        return self._layers[tile.first_pair], self._layers[tile.stop_pair - 1]

    def size(self, tile: Tile) -> int:
        return (self._before[tile.stop_pair] - self._before[tile.first_pair]) * tile.units

    def entries(self, side: Side, tile: Tile) -> slice:
        size, shard, _ = self.pagings[side]
        first, last = tile.first_unit, tile.stop_unit - 1
        if not self._filled[side]:
            first, last = self.common.rows(np.array([first, last]), shard).tolist()
        return slice(first // size, last // size + 1)

    def pages(self, side: Side, tile: Tile, tables: Tables) -> Ints:
        return tables[self.group_numbers[side]][self.entries(side, tile)]

    def address(self, side: Side, tile: Tile) -> int:
        """The address of the tile's first buffer."""
        return self._members[tile.first_pair][1].addresses[side]

    def offsets(self, tile: Tile) -> int:
        """About how many offsets it takes to describe `tile`."""
        return -(-tile.units * MAX_OFFSETS // self._most_units)

    def cut(self, tile: Tile) -> list[Tile]:
        """Return tiles of at most `MAX_OFFSETS`."""
        group_plan, first, stop, start, end = tile
        if end - start <= (most := self._most_units):
            return [tile]
        return [
            Tile(group_plan, first, stop, at, min(at + most, end)) for at in range(start, end, most)
        ]

    def estimate_ranges(self, tile: Tile, source_runs: Sequence[int], tables: Tables) -> int:
        """About how many ranges writing `tile` in place takes.

        Args:
            source_runs: The runs in each of the source's tables, up to the end of the tile.
            tables: The destination's.
        """
        runs = steps = -(-tile.units // self._step)
        if steps > 1:
            theirs = -(-source_runs[self.group_numbers[SOURCE]] * tile.units // tile.stop_unit)
            ours = count_runs(self.pages(DESTINATION, tile, tables))
            runs = max(1, min(steps, theirs + ours - 1))
        return sum(
            len(layers)
            * _count(geometry, self._step)
            * (runs if self._steps_adjoin(geometry, self._step) else steps)
            for geometry, _, layers in self._families(tile, self._step)
        )

    def blocks(self, side: Side, tile: Tile, pages: Ints) -> list[tuple[Block, list[int]]]:
        """Describe one side of `tile`. Each block comes with the layers of its bases."""
        if (recipes := self._recipes.get((side, tile))) is None:
            recipes = list(self._compile(side, tile))
            if tile.units <= _KEPT_STEPS * self._step:
                _keep(self._recipes, (side, tile), recipes)
        described = []
        for entries, stride, within, pattern, by_pattern, bases, width, layers in recipes:
            offsets = pages[entries] * stride + within
            if pattern is not None:
                offsets = pattern[:, None] + offsets if by_pattern else offsets[:, None] + pattern
            described.append((Block(bases, offsets.ravel(), width), layers))
        return described

    def _compile(self, side: Side, tile: Tile) -> Iterator[_BlockTemplate]:
        paging, filled = self.pagings[side], self._filled[side]
        size, first = paging.rows, self.entries(side, tile).start
        for units, starts in self._segments(tile):
            entries: slice | Ints
            unit: Ints | int
            if filled and isinstance(starts, range) and (len(starts) == 1 or starts.step == size):
                position, unit = divmod(starts.start, size)
                entries = slice(position - first, position - first + len(starts))
            else:
                if isinstance(rows := starts, range):
                    rows = np.arange(rows.start, rows.stop, rows.step)
                rows = rows if filled else self.common.rows(rows, paging.shard)
                positions, unit = np.divmod(rows, size)
                entries = positions - first
            for geometry, bases, layers in self._families(tile, units):
                width, pattern = pattern_of(geometry, units, side)
                single = len(pattern) == 1
                within = paging.offsets(unit, geometry.unit_strides[side])
                yield _BlockTemplate(
                    entries,
                    np.array(geometry.page_strides[side]),
                    np.array(within + (pattern[0] if single else 0)),
                    None if single else pattern,
                    self._steps_adjoin(geometry, units),
                    bases[side],
                    width,
                    layers,
                )

    def _units(self, tokens: int, total: int) -> int:
        """How many units the first `tokens` of `total` complete."""
        size = self._unit_tokens
        return self.common.below(-(-tokens // size) if tokens == total else tokens // size)

    def _families(self, tile: Tile, units: int) -> list[BufferFamily]:
        key = tile.first_pair, tile.stop_pair, units
        if (families := self._kept.get(key)) is None:
            alike: dict[Geometry, list[FamilyMember]] = {}
            for geometry, member in self._members[tile.first_pair : tile.stop_pair]:
                alike.setdefault(geometry, []).append(member)
            families = [each for some in alike.items() for each in families_of(*some, units)]
            _keep(self._kept, key, families)
        return families

    def _steps_adjoin(self, geometry: Geometry, units: int) -> bool:
        """Whether a fragment of `units` units ends where the next page's starts, on both sides."""
        width, _ = pattern_of(geometry, units, SOURCE)
        return all(self._filled) and all(
            page_stride * units == width * paging.rows
            for page_stride, paging in zip(geometry.page_strides, self.pagings, strict=True)
        )

    def _segments(self, tile: Tile) -> list[tuple[int, range | Ints]]:
        """Split the units where either side's stretches end. Return the starts, by length."""
        first, stop, step = tile.first_unit, tile.stop_unit, self._step
        if math.gcd(*self._stretches) == step:  # then only the ends can be shorter than a step
            head = min(first + -first % step, stop)
            tail = max(stop - stop % step, head)
            segments = (
                (head - first, range(first, first + 1)),
                (step, range(head, tail, step)),
                (stop - tail, range(tail, tail + 1)),
            )
            return [(units, starts) for units, starts in segments if units and starts]
        cuts = [np.arange(first - first % size + size, stop, size) for size in self._stretches]
        edges = np.concatenate([[first], *cuts, [stop]])
        edges.sort(kind="stable")
        lengths = edges[1:] - edges[:-1]
        present = np.flatnonzero(np.bincount(lengths)).tolist()
        return [(length, edges[:-1][lengths == length]) for length in present if length]


def count_runs(pages: Ints) -> int:
    """Count the runs of consecutive page numbers. A stretch of `NO_PAGE` is one."""
    if len(pages) < 2:
        return 1
    try:
        steps = pages[1:] - pages[:-1]
        return int(np.count_nonzero((steps != 1) & (steps != 0))) + 1
    except MemoryError:  # the count only steers speed, so its upper bound will do
        return len(pages)


def _keep(table: dict[_K, _V], key: _K, value: _V) -> None:
    if len(table) >= _KEPT:
        table.clear()
    table[key] = value


def _count(geometry: Geometry, units: int) -> int:
    """How many fragments `units` units of one buffer have."""
    return math.prod(dimension.size for dimension in geometry.fold(units)[1])
