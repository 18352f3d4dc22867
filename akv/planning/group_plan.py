"""The heart of the planner: from tokens to tiles, and from a tile and its pages to blocks.

The package's docstring has an example. Two more words are used here:

- A *stretch* is a run of units that one side keeps at even intervals within one page.
- A *step* is the shorter of the two sides' stretches. A block has the same fragments for each step.
"""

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
"""The most offsets in the description of one grant. This also bounds the grant's message."""
_CACHED_ENTRIES = 1024  # the most entries in each of a group plan's two caches
_CACHED_STEPS = 64  # a longer tile is not cached: moving it takes far longer than compiling it

_K = TypeVar("_K")
_V = TypeVar("_V")


class BufferPair(NamedTuple):
    """A buffer that both sides have: its number on each, and the part of a unit that they share."""

    source: int
    destination: int
    box: Box


class Tile(NamedTuple):
    """A range of units in a range of one group plan's pairs. A grant lists tiles.

    `group` is the number of the group plan. Units are numbered among those that both sides have,
    which is all of them unless tokens are sharded.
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
    """The part of a block that does not depend on the page numbers, and so can be cached."""

    entries: slice | Ints  # the entry of the page table for each step
    stride: Ints  # the bytes from one page to the next
    within: Ints  # where each step starts in its page
    pattern: Ints | None  # the offsets of a step's fragments, if it has several
    by_pattern: bool  # order by fragment and then by step, so that consecutive pages merge
    bases: Ints
    width: int
    layers: list[int]


class GroupPlan:
    """The part of a peer plan that goes from one source group into one destination group.

    All its pairs of buffers have the same `Paging` on each side. Both sides compile the same plan,
    so they break a tile into the same fragments in the same order.

    Attributes:
        number: Its index in the peer plan's `groups`.
        pairs: The buffers that it copies, in order of layer.
        group_numbers: The index of its group in each side's layout, by `Side`.
        layouts: That group on each side.
        pagings: How each side keeps its units in its pages.
        common: The units that both sides have.
    """

    def __init__(
        self, number: int, layouts: tuple[Layout, Layout], pairs: Sequence[BufferPair]
    ) -> None:
        self.number, self.pairs = number, pairs
        self.group_numbers = [
            side.group_numbers[n] for side, n in zip(layouts, pairs[0][:2], strict=True)
        ]
        self.layouts = [side.groups[n] for side, n in zip(layouts, self.group_numbers, strict=True)]
        borders = [sorted(side.borders) for side in layouts]
        self._members: list[tuple[Geometry, FamilyMember]] = []
        for pair in pairs:
            ours, theirs = layouts[0].buffers[pair.source], layouts[1].buffers[pair.destination]
            allocations = (
                bisect_right(borders[0], ours.address),
                bisect_right(borders[1], theirs.address),
            )
            member = FamilyMember((ours.address, theirs.address), allocations, ours.layer)
            self._members.append((Geometry.of(ours, theirs, pair.box), member))
        self._layers = [member.layer for _, member in self._members]
        self._bytes_before = [
            0,
            *itertools.accumulate(each.unit_bytes for each, _ in self._members),
        ]
        buffers = [side.buffers[n] for side, n in zip(layouts, pairs[0][:2], strict=True)]
        self._unit_tokens = self.layouts[SOURCE].unit_tokens(buffers[SOURCE]) or MAX_COUNT + 1
        self.pagings = list(map(Paging.of, self.layouts, buffers))
        self.common = common_units(*(buffer.shard for buffer in buffers))
        self._all_common = [self.common.cover(buffer.shard) for buffer in buffers]
        self._stretches = list(map(self.common.stretch, self.pagings))
        self._windowed = any(group.window for group in self.layouts)
        self._cached_families: dict[tuple[int, int, int], list[BufferFamily]] = {}
        self._templates: dict[tuple[Side, Tile], list[_BlockTemplate]] = {}

        self._step = step = min(self._stretches)
        offsets = sum(
            _fragments_in(each, step) for each in {geometry for geometry, _ in self._members}
        )
        # A grant also lists the destination's pages between two steps, which other sources fill.
        rows, shard, _ = self.pagings[DESTINATION]
        listed = math.ceil(step * shard.fraction / self.common.fraction / rows)
        most = max(1, MAX_OFFSETS * step // max(offsets, listed))
        self._most_units = most - most % step or most

    def wanted(self, pairs: Span, start: int, stop: int, tokens: int) -> list[Tile]:
        """Return tiles for the units that the tokens `[start, stop)` complete, out of `tokens`.

        Tokens that are stale on either side are left out. Sides with different page sizes disagree
        on which those are, but all of them lie between the sinks and the window.
        """
        if not self._windowed:
            first, last = self._units(start, tokens), self._units(stop, tokens)
            return [Tile(self.number, *pairs, first, last)] if first < last else []
        stale = [span for group in self.layouts if (span := group.stale(tokens))]
        gap = (min(first for first, _ in stale), max(last for _, last in stale)) if stale else None
        spans = [[self._units(end, tokens) for end in span] for span in without((start, stop), gap)]
        return [Tile(self.number, *pairs, *span) for span in spans if span[0] < span[1]]

    def round_up(self, tokens: int) -> int:
        """Round a count of tokens up to a whole number of units."""
        return tokens + -tokens % self._unit_tokens

    def of_layers(self, pairs: Span, first: int, last: int) -> Span:
        """Narrow `pairs` to those of the layers from `first` to `last`."""
        return bisect_left(self._layers, first, *pairs), bisect_right(self._layers, last, *pairs)

    def layers(self, tile: Tile) -> list[int]:
        return self._layers[tile.first_pair : tile.stop_pair]

    def layer_span(self, tile: Tile) -> tuple[int, int]:
        """Return the tile's lowest layer and its highest."""
        return self._layers[tile.first_pair], self._layers[tile.stop_pair - 1]

    def size(self, tile: Tile) -> int:
        return (
            self._bytes_before[tile.stop_pair] - self._bytes_before[tile.first_pair]
        ) * tile.units

    def entries(self, side: Side, tile: Tile) -> slice:
        """Return the entries of one side's page table that hold the tile."""
        size, shard, _ = self.pagings[side]
        first, last = tile.first_unit, tile.stop_unit - 1
        if not self._all_common[side]:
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
        """Split a tile into tiles that each take at most `MAX_OFFSETS` to describe."""
        group, first, stop, start, end = tile
        if end - start <= (most := self._most_units):
            return [tile]
        return [Tile(group, first, stop, at, min(at + most, end)) for at in range(start, end, most)]

    def estimate_ranges(self, tile: Tile, source_runs: Sequence[int], tables: Tables) -> int:
        """Estimate how many ranges it takes to write `tile` in place.

        Args:
            source_runs: The `count_runs` of each of the source's tables, up to the end of the tile.
            tables: The destination's page tables.
        """
        runs = steps = -(-tile.units // self._step)
        if steps > 1:
            theirs = -(-source_runs[self.group_numbers[SOURCE]] * tile.units // tile.stop_unit)
            ours = count_runs(self.pages(DESTINATION, tile, tables))
            runs = max(1, min(steps, theirs + ours - 1))
        return sum(
            len(layers)
            * _fragments_in(geometry, self._step)
            * (runs if self._steps_adjoin(geometry, self._step) else steps)
            for geometry, _, layers in self._families(tile, self._step)
        )

    def blocks(self, side: Side, tile: Tile, pages: Ints) -> list[tuple[Block, list[int]]]:
        """Describe one side of `tile`. Each block comes with the layers of its bases.

        Args:
            pages: Only the pages that hold the tile, as the method `pages` returns them.
        """
        if (templates := self._templates.get((side, tile))) is None:
            templates = list(self._compile(side, tile))
            if tile.units <= _CACHED_STEPS * self._step:
                _remember(self._templates, (side, tile), templates)
        described = []
        for entries, stride, within, pattern, by_pattern, bases, width, layers in templates:
            offsets = pages[entries] * stride + within
            if pattern is not None:
                offsets = pattern[:, None] + offsets if by_pattern else offsets[:, None] + pattern
            described.append((Block(bases, offsets.ravel(), width), layers))
        return described

    def _compile(self, side: Side, tile: Tile) -> Iterator[_BlockTemplate]:
        """Yield a template for each length of segment in the tile, and each family of buffers."""
        paging, all_common = self.pagings[side], self._all_common[side]
        size, first = paging.rows, self.entries(side, tile).start
        for units, starts in self._segments(tile):
            entries: slice | Ints
            unit: Ints | int
            if (
                all_common
                and isinstance(starts, range)
                and (len(starts) == 1 or starts.step == size)
            ):
                position, unit = divmod(starts.start, size)
                entries = slice(position - first, position - first + len(starts))
            else:
                if isinstance(rows := starts, range):
                    rows = np.arange(rows.start, rows.stop, rows.step)
                rows = rows if all_common else self.common.rows(rows, paging.shard)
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
        """Count the common units that the first `tokens` of a request of `total` complete."""
        size = self._unit_tokens
        return self.common.below(-(-tokens // size) if tokens == total else tokens // size)

    def _families(self, tile: Tile, units: int) -> list[BufferFamily]:
        """Sort the tile's buffers into families, for segments that are `units` long."""
        key = tile.first_pair, tile.stop_pair, units
        if (families := self._cached_families.get(key)) is None:
            alike: dict[Geometry, list[FamilyMember]] = {}
            for geometry, member in self._members[tile.first_pair : tile.stop_pair]:
                alike.setdefault(geometry, []).append(member)
            families = [each for some in alike.items() for each in families_of(*some, units)]
            _remember(self._cached_families, key, families)
        return families

    def _steps_adjoin(self, geometry: Geometry, units: int) -> bool:
        """Whether a fragment of `units` units ends where the next page's starts, on both sides."""
        width, _ = pattern_of(geometry, units, SOURCE)
        return all(self._all_common) and all(
            page_stride * units == width * paging.rows
            for page_stride, paging in zip(geometry.page_strides, self.pagings, strict=True)
        )

    def _segments(self, tile: Tile) -> list[tuple[int, range | Ints]]:
        """Split the tile's units wherever a stretch ends on either side.

        Return each length of segment, with the first unit of every segment of that length.
        """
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
    """Count the runs of consecutive page numbers. Neighbouring `NO_PAGE`s count as one run."""
    if len(pages) < 2:
        return 1
    try:
        steps = pages[1:] - pages[:-1]
        return int(np.count_nonzero((steps != 1) & (steps != 0))) + 1
    except MemoryError:  # the count only steers speed, so its upper bound will do
        return len(pages)


def _remember(table: dict[_K, _V], key: _K, value: _V) -> None:
    if len(table) >= _CACHED_ENTRIES:
        table.clear()
    table[key] = value


def _fragments_in(geometry: Geometry, units: int) -> int:
    """Count the fragments in so many `units` of one buffer."""
    return math.prod(dimension.size for dimension in geometry.fold(units)[1])
