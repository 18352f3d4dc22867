"""The planner: two layouts and two page tables in, arrays of ranges out."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from akv.backends.transport import Ranges, Spans
from akv.cache.layout import Ints, Layout, Span, Tables, without
from akv.planning.pattern import Box, Geometry, pattern_of

Side = Literal[0, 1]
SOURCE: Side = 0
DESTINATION: Side = 1
_Segments = list[tuple[int, Ints]]

_MAX_PIECE_PAGES = 65536  # bounds a grant's message, and the arrays that plan it
_MAX_SAMPLE = 16384  # fragments that compiling a leg may plan to learn how they merge


class Pair(NamedTuple):
    """One buffer: its number on each side, and the part of it that both have."""

    source: int
    destination: int
    box: Box


class Piece(NamedTuple):
    """Some cells of some pairs of one leg: what one grant covers."""

    leg: int
    first_pair: int
    stop_pair: int
    first_cell: int
    stop_cell: int

    @property
    def cells(self) -> int:
        return self.stop_cell - self.first_cell


class Rows(NamedTuple):
    """Fragments of one width, at the same offsets in each of several buffers of one side."""

    buffers: list[int]
    offsets: Ints
    width: int


class Leg:
    """The pairs that go from one group into one group, and whose cells are of one kind.

    Both sides compile the same leg, and so cut a piece into the same fragments in the same order.
    That is why a staging slot needs no table of contents. A method that takes a piece and pages
    takes only the entries of a page table that hold the piece, as `pages` returns them.
    """

    def __init__(self, number: int, layouts: tuple[Layout, Layout], pairs: Sequence[Pair]) -> None:
        self.number, self.pairs = number, pairs
        self.homes = [side.homes[n] for side, n in zip(layouts, pairs[0][:2], strict=True)]
        self.groups = [side.groups[home] for side, home in zip(layouts, self.homes, strict=True)]
        sources = [layouts[SOURCE].buffers[pair.source] for pair in pairs]
        self._layers = [buffer.layer for buffer in sources]
        self._buffers = [pair.source for pair in pairs], [pair.destination for pair in pairs]
        families: dict[Geometry, int] = {}
        self._family = [
            families.setdefault(
                Geometry.of(buffer, layouts[DESTINATION].buffers[pair.destination], pair.box),
                len(families),
            )
            for buffer, pair in zip(sources, pairs, strict=True)
        ]
        self._geometries = list(families)
        sizes = [self._geometries[family].cell_bytes for family in self._family]
        self._before = [0, *itertools.accumulate(sizes)]
        self.widest_cell = max(sizes)  # no piece can be cut smaller
        self._sizes, self._targets = np.array(sizes), np.array(self._buffers[DESTINATION])
        self._addresses = [np.array([b.address for b in side.buffers]) for side in layouts]
        self._borders = [np.sort(side.borders) for side in layouts]
        self._by_token = sources[0].token_stride is not None
        self._page_cells = [(self._by_token and g.page_tokens) or 1 for g in self.groups]

        # A step is the most cells that lie within one page on both sides.
        self._step = min(self._page_cells)
        folds = [geometry.fold(self._step) for geometry in self._geometries]
        self.narrowest = min(width for width, _ in folds)  # bytes in one fragment of a whole step
        counts = [math.prod(dimension.size for dimension in outer) for _, outer in folds]
        self._fragments = [0, *itertools.accumulate(counts[family] for family in self._family)]
        self._merged_share, self._runs_merge = 1.0, False
        if self._fragments[-1] <= _MAX_SAMPLE:
            in_one, in_two = (self._sample(steps * self._step) for steps in (1, 2))
            self._merged_share, self._runs_merge = in_one / self._fragments[-1], in_two == in_one

    def wanted(self, pairs: Span, start: int, stop: int, tokens: int) -> list[Piece]:
        """Return what the tokens `[start, stop)` complete of a request of `tokens`.

        What either side calls stale is left out. With other page sizes that differs, but it all
        lies between the sinks and the window.
        """
        stale = [span for group in self.groups if (span := group.stale(tokens))]
        gap = (min(first for first, _ in stale), max(last for _, last in stale)) if stale else None
        spans = [[self._cells(end, tokens) for end in span] for span in without((start, stop), gap)]
        return [Piece(self.number, *pairs, *span) for span in spans if span[0] < span[1]]

    def of_layers(self, pairs: Span, first: int, last: int) -> Span:
        """Narrow `pairs` to those of the layers from `first` to `last`."""
        return bisect_left(self._layers, first, *pairs), bisect_right(self._layers, last, *pairs)

    def layers(self, piece: Piece) -> list[int]:
        return self._layers[piece.first_pair : piece.stop_pair]

    def size(self, piece: Piece) -> int:
        return (self._before[piece.stop_pair] - self._before[piece.first_pair]) * piece.cells

    def count(self, piece: Piece, totals: Ints, sign: int) -> None:
        """Add the bytes of `piece` to each destination buffer's total, or take them away."""
        pairs = slice(piece.first_pair, piece.stop_pair)
        totals[self._targets[pairs]] += self._sizes[pairs] * (sign * piece.cells)

    def entries(self, side: Side, piece: Piece) -> slice:
        size = self._page_cells[side]
        return slice(piece.first_cell // size, -(-piece.stop_cell // size))

    def pages(self, side: Side, piece: Piece, tables: Tables) -> Ints:
        return tables[self.homes[side]][self.entries(side, piece)]

    def estimate_fragments(self, piece: Piece) -> int:
        """About how many fragments `piece` has before merging, which is what planning costs."""
        return self._step_fragments(piece) * self._steps(piece)

    def estimate_ranges(self, piece: Piece, source_runs: Sequence[int], tables: Tables) -> int:
        """About how many ranges remain after merging.

        Args:
            source_runs: The runs in each of the source's tables, up to the end of the piece.
            tables: The destination's.
        """
        steps = self._steps(piece)
        if self._runs_merge and steps > 1:
            theirs = -(-source_runs[self.homes[SOURCE]] * piece.cells // piece.stop_cell)
            ours = count_runs(self.pages(DESTINATION, piece, tables))
            steps = max(1, min(steps, theirs + ours - 1))
        return max(1, round(self._step_fragments(piece) * self._merged_share)) * steps

    def cut(self, piece: Piece, limit: int, *, staged: bool) -> list[Piece]:
        """Return a piece of at most `limit` bytes, or else of one cell, and then what is left.

        A staged piece has few buffers, as copying costs per buffer. One in place keeps them all, so
        that their ranges can merge.
        """
        if self.size(piece) <= limit and piece.cells <= _MAX_PIECE_PAGES:
            return [piece]
        leg, first, stop, start, end = piece
        room = self._before[first] + limit // (piece.cells if staged else 1)
        split = max(first + 1, bisect_right(self._before, room, first, stop + 1) - 1)
        fit = limit // (self._before[split] - self._before[first])
        middle = start + max(1, min(fit, _MAX_PIECE_PAGES * self._step))
        if (aligned := middle - middle % max(self._page_cells)) > start and middle < end:
            middle = aligned
        parts = (
            Piece(leg, first, split, start, min(middle, end)),
            Piece(leg, first, split, middle, end),
            Piece(leg, split, stop, start, end),
        )
        return [part for part in parts if part.cells > 0 and part.stop_pair > part.first_pair]

    def rows(self, side: Side, piece: Piece, pages: Ints) -> list[Rows]:
        """Return one side's fragments, in the order in which a slot holds them."""
        return self._rows(side, piece, pages, self._segments(piece))

    def plan(self, piece: Piece, source_pages: Ints, destination_pages: Ints) -> Ranges:
        """Return the ranges that write `piece` in place, with adjacent ones merged."""
        segments = self._segments(piece)
        sources = self._rows(SOURCE, piece, source_pages, segments)
        destinations = self._rows(DESTINATION, piece, destination_pages, segments)
        return self._merge(
            self._locate(SOURCE, sources), self._locate(DESTINATION, destinations), _widths(sources)
        )

    def pack(self, piece: Piece, source_pages: Ints, slot: int) -> Ranges:
        """Return the ranges that fill the slot at address `slot` with no gather before."""
        sources = self.rows(SOURCE, piece, source_pages)
        lengths = _widths(sources)
        return Ranges(self._locate(SOURCE, sources), slot + lengths.cumsum() - lengths, lengths)

    def spans(self, piece: Piece, destination_pages: Ints) -> Spans:
        """Return the memory that writing `piece` in place fills."""
        destinations = self.rows(DESTINATION, piece, destination_pages)
        return Spans(self._locate(DESTINATION, destinations), _widths(destinations))

    def _cells(self, tokens: int, total: int) -> int:
        """How many cells the first `tokens` of `total` complete."""
        if self._by_token:
            return tokens
        group = self.groups[SOURCE]
        return group.pages_for(total) if tokens == total else tokens // (group.page_tokens or total)

    def _step_fragments(self, piece: Piece) -> int:
        return self._fragments[piece.stop_pair] - self._fragments[piece.first_pair]

    def _steps(self, piece: Piece) -> int:
        return -(-piece.cells // self._step)

    def _sample(self, cells: int) -> int:
        tables = (np.arange(-(-cells // size)) for size in self._page_cells)
        return len(self.plan(Piece(self.number, 0, len(self.pairs), 0, cells), *tables).lengths)

    def _rows(self, side: Side, piece: Piece, pages: Ints, segments: _Segments) -> list[Rows]:
        size, pairs = self._page_cells[side], slice(piece.first_pair, piece.stop_pair)
        members = {0: self._buffers[side][pairs]}
        if len(self._geometries) > 1:
            buffers, members = members[0], {}
            for family, buffer in zip(self._family[pairs], buffers, strict=True):
                members.setdefault(family, []).append(buffer)
        rows = []
        for cells, starts in segments:
            page, cell = pages, None
            if cells < size or len(starts) < len(pages):
                position, cell = np.divmod(starts, size)
                page = pages[position - piece.first_cell // size]
            for family, buffers in members.items():
                geometry = self._geometries[family]
                width, pattern = pattern_of(geometry, cells, side)
                base = page * geometry.page_strides[side]
                if cell is not None:
                    base += cell * geometry.cell_strides[side]
                rows.append(Rows(buffers, (base[:, None] + pattern).ravel(), width))
        return rows

    def _segments(self, piece: Piece) -> _Segments:
        """Split the cells at each side's page boundaries. Return the starts, grouped by length."""
        first, stop, step = piece.first_cell, piece.stop_cell, self._step
        if math.gcd(first, stop, *self._page_cells) == step:
            return [(step, np.arange(first, stop, step))]
        cuts = [np.arange(first - first % size + size, stop, size) for size in {*self._page_cells}]
        edges = np.concatenate([[first], *cuts, [stop]])
        edges.sort(kind="stable")
        lengths = edges[1:] - edges[:-1]
        present = np.flatnonzero(np.bincount(lengths)).tolist()
        return [(length, edges[:-1][lengths == length]) for length in present if length]

    def _locate(self, side: Side, rows: list[Rows]) -> Ints:
        addresses = self._addresses[side]
        return _join([(addresses.take(r.buffers)[:, None] + r.offsets).ravel() for r in rows])

    def _merge(self, sources: Ints, destinations: Ints, lengths: Ints) -> Ranges:
        if len(lengths) == 1:
            return Ranges(sources, destinations, lengths)
        order = destinations.argsort(kind="stable")
        sources, destinations, lengths = sources[order], destinations[order], lengths[order]
        joins = (sources + lengths)[:-1] == sources[1:]
        joins &= (destinations + lengths)[:-1] == destinations[1:]
        if not np.count_nonzero(joins):
            return Ranges(sources, destinations, lengths)
        for addresses, borders in zip((sources, destinations), self._borders, strict=True):
            region = borders.searchsorted(addresses, side="right")
            joins &= region[:-1] == region[1:]
        heads = np.flatnonzero(np.concatenate([[True], ~joins]))
        return Ranges(sources[heads], destinations[heads], np.add.reduceat(lengths, heads))


def count_runs(pages: Ints) -> int:
    """Count the runs of consecutive page numbers. A stretch of `NO_PAGE` is one."""
    if len(pages) < 2:
        return 1
    steps = pages[1:] - pages[:-1]
    return int(np.count_nonzero((steps != 1) & (steps != 0))) + 1


def _widths(rows: list[Rows]) -> Ints:
    return _join([np.array([r.width]).repeat(len(r.buffers) * len(r.offsets)) for r in rows])


def _join(parts: list[Ints]) -> Ints:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
