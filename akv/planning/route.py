"""The planner: two layouts and two page tables in, arrays of ranges out."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from akv.backends.transport import Ranges, Spans
from akv.cache.layout import Ints, Layout
from akv.planning.pattern import Geometry

Side = Literal[0, 1]
SOURCE: Side = 0
DESTINATION: Side = 1

_MAX_PIECE_PAGES = 65536  # bounds a grant's message, and the arrays that plan it
_MAX_SAMPLE = 16384  # fragments that compiling a route may plan to learn how they merge


class Piece(NamedTuple):
    """Some tokens of some buffers: what one grant covers. Buffers count in the source's order."""

    first_buffer: int
    stop_buffer: int
    first_token: int
    stop_token: int


class Rows(NamedTuple):
    """Fragments of one width, at the same offsets in each of several buffers of one side."""

    buffers: list[int]
    offsets: Ints
    width: int


def obstacles(source: Layout, destination: Layout) -> list[str]:
    """Give every reason why `source` cannot be written into `destination`."""
    wanted = {buffer.name: buffer for buffer in destination.buffers}
    reasons = []
    for buffer in source.buffers:
        twin = wanted.pop(buffer.name, None)
        if twin is None:
            reasons.append(f"the receiver has no {buffer.name}")
        elif (buffer.dtype, buffer.itemsize, buffer.shape) != (
            twin.dtype,
            twin.itemsize,
            twin.shape,
        ):
            reasons.append(
                f"{buffer.name} is {buffer.dtype} {buffer.shape} on the sender "
                f"and {twin.dtype} {twin.shape} on the receiver"
            )
    return reasons


def count_runs(pages: Ints) -> int:
    """Count the runs of consecutive page numbers."""
    return int(np.count_nonzero(pages[1:] - pages[:-1] != 1)) + 1


class Route:
    """What follows from a pair of layouts, compiled once for each peer.

    Both sides compile the same route, and so cut a piece into the same fragments in the same
    order. That is why a staging slot needs no table of contents. The layouts must have no
    `obstacles`. A method that takes a piece takes only the entries of a page table that hold it.
    """

    def __init__(self, source: Layout, destination: Layout) -> None:
        self.layouts = source, destination
        index = {buffer.name: i for i, buffer in enumerate(destination.buffers)}
        self.targets = [index[buffer.name] for buffer in source.buffers]
        families: dict[Geometry, int] = {}
        self._family = [
            families.setdefault(Geometry.of(buffer, destination.buffers[target]), len(families))
            for buffer, target in zip(source.buffers, self.targets, strict=True)
        ]
        self._geometries = list(families)
        self._sizes = [buffer.token_bytes for buffer in source.buffers]
        self._before = [0, *itertools.accumulate(self._sizes)]
        self._addresses = [np.array([b.address for b in side.buffers]) for side in self.layouts]
        self._borders = [np.sort([start for start, _ in side.regions]) for side in self.layouts]

        # A step is the most tokens that lie within one page on both sides.
        self._step = min(source.page_tokens, destination.page_tokens)
        folds = [geometry.fold(self._step) for geometry in self._geometries]
        self.narrowest = min(width for width, _ in folds)  # bytes in one fragment of a whole step
        counts = [math.prod(dimension.size for dimension in outer) for _, outer in folds]
        self._step_fragments = sum(counts[family] for family in self._family)
        self._step_ranges, self._runs_merge = self._step_fragments, False
        if self._step_fragments <= _MAX_SAMPLE:
            self._step_ranges, in_two = (self._sample(steps * self._step) for steps in (1, 2))
            self._runs_merge = in_two == self._step_ranges

    @property
    def widest_token(self) -> int:
        """The bytes of one token in the widest buffer: no piece can be cut smaller."""
        return max(self._sizes)

    def whole(self, first_token: int, stop_token: int) -> Piece:
        return Piece(0, len(self.targets), first_token, stop_token)

    def size(self, piece: Piece) -> int:
        width = self._before[piece.stop_buffer] - self._before[piece.first_buffer]
        return width * (piece.stop_token - piece.first_token)

    def positions(self, side: Side, piece: Piece) -> slice:
        return self.layouts[side].positions(piece.first_token, piece.stop_token)

    def estimate_fragments(self, piece: Piece) -> int:
        """About how many fragments `piece` has before merging, which is what planning costs."""
        return self._step_fragments * self._steps(piece)

    def estimate_ranges(self, piece: Piece, runs: int) -> int:
        """About how many ranges remain after merging, given the runs in both page tables."""
        steps = self._steps(piece)
        return self._step_ranges * (min(steps, runs) if self._runs_merge else steps)

    def cut_by_tokens(self, piece: Piece, limit: int) -> Iterator[Piece]:
        """Cut into pieces of about `limit` bytes that keep all buffers, so that they can merge."""
        fit = limit // self.size(piece._replace(first_token=0, stop_token=1))
        page = max(layout.page_tokens for layout in self.layouts)
        stride = max(1, min(fit, _MAX_PIECE_PAGES * self._step))
        if stride > page:
            stride -= stride % page
        for start in range(piece.first_token, piece.stop_token, stride):
            yield piece._replace(
                first_token=start, stop_token=min(start + stride, piece.stop_token)
            )

    def cut_by_buffers(self, piece: Piece, limit: int) -> Iterator[Piece]:
        """Cut into pieces of at most `limit` bytes in few buffers, as copying costs per buffer."""
        first = piece.first_buffer
        while first < piece.stop_buffer:
            stop = first + 1
            while (
                stop < piece.stop_buffer
                and self.size(piece._replace(first_buffer=first, stop_buffer=stop + 1)) <= limit
            ):
                stop += 1
            yield from self.cut_by_tokens(
                piece._replace(first_buffer=first, stop_buffer=stop), limit
            )
            first = stop

    def rows(self, side: Side, piece: Piece, pages: Ints) -> list[Rows]:
        """Return one side's fragments, in the order in which a slot holds them."""
        page_tokens = self.layouts[side].page_tokens
        members: dict[int, list[int]] = {}
        for buffer in range(piece.first_buffer, piece.stop_buffer):
            own = buffer if side == SOURCE else self.targets[buffer]
            members.setdefault(self._family[buffer], []).append(own)
        rows = []
        for tokens, starts in self._segments(piece):
            position, token = np.divmod(starts, page_tokens)
            page = pages[position - piece.first_token // page_tokens]
            for family, buffers in members.items():
                geometry = self._geometries[family]
                width, pattern = geometry.pattern(tokens, side)
                base = page * geometry.page_strides[side] + token * geometry.token_strides[side]
                rows.append(Rows(buffers, (base[:, None] + pattern).ravel(), width))
        return rows

    def plan(self, piece: Piece, source_pages: Ints, destination_pages: Ints) -> Ranges:
        """Return the ranges that write `piece` in place, with adjacent ones merged."""
        sources = self.rows(SOURCE, piece, source_pages)
        destinations = self.rows(DESTINATION, piece, destination_pages)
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

    def _steps(self, piece: Piece) -> int:
        return -(-(piece.stop_token - piece.first_token) // self._step)

    def _sample(self, tokens: int) -> int:
        tables = (np.arange(layout.pages_for(tokens)) for layout in self.layouts)
        return len(self.plan(self.whole(0, tokens), *tables).lengths)

    def _segments(self, piece: Piece) -> list[tuple[int, Ints]]:
        """Split the tokens at each side's page boundaries. Return the starts, grouped by length."""
        first, stop = piece.first_token, piece.stop_token
        sizes = {layout.page_tokens for layout in self.layouts}
        cuts = [np.arange(first - first % size + size, stop, size) for size in sizes]
        edges = np.concatenate([[first], *cuts, [stop]])
        edges.sort(kind="stable")
        lengths = edges[1:] - edges[:-1]
        present = np.flatnonzero(np.bincount(lengths)).tolist()
        return [(length, edges[:-1][lengths == length]) for length in present if length]

    def _locate(self, side: Side, rows: list[Rows]) -> Ints:
        addresses = self._addresses[side]
        return np.concatenate([(addresses[r.buffers, None] + r.offsets).ravel() for r in rows])

    def _merge(self, sources: Ints, destinations: Ints, lengths: Ints) -> Ranges:
        order = np.argsort(destinations, kind="stable")
        sources, destinations, lengths = sources[order], destinations[order], lengths[order]
        joins = np.ones(len(lengths) - 1, np.bool_)
        for addresses, borders in zip((sources, destinations), self._borders, strict=True):
            region = borders.searchsorted(addresses, side="right")
            joins &= (addresses[:-1] + lengths[:-1] == addresses[1:]) & (region[:-1] == region[1:])
        heads = np.flatnonzero(np.concatenate([[True], ~joins]))
        return Ranges(sources[heads], destinations[heads], np.add.reduceat(lengths, heads))


def _widths(rows: list[Rows]) -> Ints:
    return np.repeat([r.width for r in rows], [len(r.buffers) * len(r.offsets) for r in rows])
