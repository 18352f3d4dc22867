"""Where a cache's bytes are, as plain data that peers can exchange."""

import math
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Tables = tuple[Ints, ...]
"""A page table for each group, with `NO_PAGE` for each page that a transfer must not touch."""
Span = tuple[int, int]
"""A start and a stop."""

NO_PAGE = -1
"""Stands in a page table where there is no page: under a prefix, or behind a window."""
_NO_PAGE_BYTES = np.int64(NO_PAGE).tobytes()

MAX_GROUPS, MAX_BUFFERS, MAX_AXES, MAX_NAME = 256, 4096, 16, 128
MAX_PERIOD = 1 << 17
"""The largest `total` of a token shard. It bounds the work of comparing two shards."""
SHORT_TABLE = 1024
"""Up to this many pages, plain Python is quicker than NumPy, whose code is not in the CPU cache."""

# The bounds keep a peer's layout inside 64-bit arithmetic.
Index = Annotated[int, Meta(ge=0, lt=2**31)]
Size = Annotated[int, Meta(ge=1, lt=2**31)]
Offset = Annotated[int, Meta(ge=0, lt=2**62)]
Name = Annotated[str, Meta(max_length=MAX_NAME)]


class _Data(Struct, frozen=True, array_like=True):
    pass


class Axis(_Data, frozen=True):
    """An axis of a buffer, of which this rank has `size` indices from `first` on.

    `total` is the size of the axis in the whole model, and `stride` is in bytes.
    """

    name: Name
    size: Size
    stride: Offset
    first: Index
    total: Size

    @property
    def stop(self) -> int:
        return self.first + self.size


class TokenShard(_Data, frozen=True):
    """The units that one rank has under context parallelism.

    Out of every `total` units of a request, the rank has `run` of them, starting at `first`. It
    stores those with no gaps between them.
    """

    first: Index
    run: Size
    total: Annotated[int, Meta(ge=1, le=MAX_PERIOD)]

    def __post_init__(self) -> None:
        if self.first + self.run > self.total:
            raise ValueError("a token shard reaches past its total")

    @property
    def fraction(self) -> Fraction:
        return Fraction(self.run, self.total)


UNSHARDED = TokenShard(0, 1, 1)


class Subpage(_Data, frozen=True):
    """How a page is split into kernel blocks: each has `rows` rows, and they are `stride` apart."""

    rows: Size
    stride: Offset


class Buffer(_Data, frozen=True):
    """One role of one layer. An element is at `address` plus each index times its stride.

    A *unit* is the smallest part of a buffer that can move. It is one row of the token axis, which
    is usually one token, or one page if there is no such axis. `axes` are the axes within a unit.
    """

    layer: Index
    role: Name
    dtype: Name
    format: Name
    itemsize: Size
    address: Offset
    page_stride: Offset
    token_stride: Offset | None
    axes: Annotated[tuple[Axis, ...], Meta(max_length=MAX_AXES)]
    tokens_per_row: Size
    shard: TokenShard
    subpage: Subpage | None
    optional: bool

    def __post_init__(self) -> None:
        if len(self.shape) < len(self.axes) or any(axis.stop > axis.total for axis in self.axes):
            raise ValueError(f"{self.name} names an axis twice, or has more of one than there is")
        plain = (self.tokens_per_row, self.shard, self.subpage) == (1, UNSHARDED, None)
        if self.token_stride is None and not plain:
            raise ValueError(f"{self.name} has no token axis to divide")

    @property
    def key(self) -> tuple[int, str]:
        """What identifies this buffer on every rank of both sides."""
        return self.layer, self.role

    @property
    def name(self) -> str:
        return f"layer {self.layer} {self.role}"

    @property
    def unit_bytes(self) -> int:
        return self.itemsize * math.prod(axis.size for axis in self.axes)

    @property
    def shape(self) -> dict[str, int]:
        """The whole model's size of each axis within a unit, whatever their order in memory."""
        return dict(sorted((axis.name, axis.total) for axis in self.axes))


class GroupLayout(_Data, frozen=True, dict=True):
    """Buffers that share a page table. Without `page_tokens`, one page holds a request's state."""

    name: Name
    pages: Size
    page_tokens: Size | None
    window: Size | None
    sinks: Index
    buffers: Annotated[tuple[Buffer, ...], Meta(min_length=1, max_length=MAX_BUFFERS)]

    def __post_init__(self) -> None:
        by_token = any(buffer.token_stride is not None for buffer in self.buffers)
        if self.page_tokens is None and (by_token or self.window):
            raise ValueError("state has no token axis and no window")
        for buffer in self.buffers:
            rows, shard = self.rows(buffer), buffer.shard
            spanned = rows // shard.run * shard.total * buffer.tokens_per_row
            uneven = buffer.subpage is not None and rows % buffer.subpage.rows
            if buffer.token_stride is not None and (spanned != self.page_tokens or uneven):
                raise ValueError(f"a page of {buffer.name} is not made of whole runs and subpages")

    @cached_property
    def page_bytes(self) -> int:
        return sum(buffer.unit_bytes * self.rows(buffer) for buffer in self.buffers)

    def rows(self, buffer: Buffer) -> int:
        """How many units of `buffer` this rank has in each page."""
        if buffer.token_stride is None or self.page_tokens is None:
            return 1
        return self.page_tokens // buffer.tokens_per_row // buffer.shard.total * buffer.shard.run

    def unit_tokens(self, buffer: Buffer) -> int | None:
        """How many tokens a unit of `buffer` stands for. A unit of state stands for all."""
        return self.page_tokens if buffer.token_stride is None else buffer.tokens_per_row

    def pages_for(self, tokens: int) -> int:
        return min(tokens, 1) if self.page_tokens is None else -(-tokens // self.page_tokens)

    def entries(self, start: int, stop: int) -> slice:
        """The entries of a page table that hold the tokens `[start, stop)`."""
        first = 0 if self.page_tokens is None else start // self.page_tokens
        return slice(first, self.pages_for(stop) if stop > start else first)

    def stale(self, history: int) -> Span | None:
        return stale_tokens(history, self.page_tokens, self.window, self.sinks)

    def meaning(self, buffer: Buffer) -> str:
        """Describe what both sides must agree on to exchange `buffer`. Strides may differ."""
        parts = [buffer.dtype, str(buffer.shape)]
        if self.page_tokens is None:
            parts.append("of state")
        elif buffer.token_stride is None or buffer.tokens_per_row > 1:  # a unit cannot be cut
            parts.append(f"for each {self.unit_tokens(buffer)} tokens")
        if buffer.format:
            parts.append(f"in format {buffer.format!r}")
        if self.window is not None:
            parts.append(f"with a window of {self.window} and {self.sinks} sinks")
        return " ".join(parts)


class Layout(_Data, frozen=True, dict=True):
    """One rank's cache.

    `borders` are the addresses at which its allocations start. No copied range may span two
    allocations, even adjacent ones, because a transport registers each separately.
    """

    groups: Annotated[tuple[GroupLayout, ...], Meta(min_length=1, max_length=MAX_GROUPS)]
    borders: Annotated[tuple[Offset, ...], Meta(min_length=1, max_length=MAX_BUFFERS)]

    def __post_init__(self) -> None:
        buffers = [buffer for group in self.groups for buffer in group.buffers]
        if not len({buffer.key for buffer in buffers}) == len(buffers) <= MAX_BUFFERS:
            raise ValueError(f"a layout has at most {MAX_BUFFERS} buffers, each once")

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The buffers of all groups. A buffer's *number* is its index in this list."""
        return [buffer for group in self.groups for buffer in group.buffers]

    @cached_property
    def group_numbers(self) -> list[int]:
        """The index of each buffer's group, by buffer number."""
        return [index for index, group in enumerate(self.groups) for _ in group.buffers]

    @cached_property
    def layers(self) -> list[int]:
        return sorted({buffer.layer for buffer in self.buffers})

    def size(self, tables: Tables) -> int:
        """The bytes of the pages in `tables`."""
        return sum(
            group.page_bytes * len(present(table))
            for group, table in zip(self.groups, tables, strict=False)
        )


def bounds(numbers: NDArray[np.integer[Any]]) -> tuple[int, int]:
    """Return the least number and the greatest, or two zeros if `numbers` is empty."""
    if len(numbers) > SHORT_TABLE:
        return int(numbers.min()), int(numbers.max())
    listed = numbers.tolist() or [0]
    return min(listed), max(listed)


def present(table: Ints) -> Ints:
    """Return the pages of a table, without `NO_PAGE`."""
    short = len(table) <= SHORT_TABLE
    whole = _NO_PAGE_BYTES not in table.tobytes() if short else table.min() > NO_PAGE
    return table if whole else table[table != NO_PAGE]


def has_repeats(pages: Ints, size: int) -> bool:
    """Whether any page is listed twice. Every page number must be in `range(size)`."""
    if len(pages) <= SHORT_TABLE:
        return len(set(pages.tolist())) < len(pages)
    if len(pages) * 64 < size:  # few enough that sorting them is quicker than marking them
        ordered = np.sort(pages)
        return bool((ordered[1:] == ordered[:-1]).any())
    seen = np.zeros(size, np.bool_)
    seen[pages] = True
    return bool(np.count_nonzero(seen) < len(pages))


def run_starts(numbers: Ints) -> Ints:
    """Return the position at which each run of equal numbers starts. `numbers` is not empty."""
    starts = np.ones(len(numbers), np.bool_)
    np.not_equal(numbers[1:], numbers[:-1], out=starts[1:])
    return starts.nonzero()[0]


def stale_tokens(history: int, size: int | None, window: int | None, sinks: int) -> Span | None:
    """The tokens, in whole pages of `size`, that no query after `history` tokens attends to."""
    if window is None or size is None:
        return None
    first, stop = -(-min(history, sinks) // size), (history + 1 - window) // size
    return (first * size, stop * size) if stop > first else None


def without(span: Span, gap: Span | None) -> list[Span]:
    """Return the parts of `span` that lie outside `gap`."""
    start, stop = span
    parts = [span] if gap is None else [(start, min(stop, gap[0])), (max(start, gap[1]), stop)]
    return [part for part in parts if part[0] < part[1]]
