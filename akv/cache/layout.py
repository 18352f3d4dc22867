"""Where a cache's bytes are, as plain data that peers can exchange."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

Ints = NDArray[np.int64]

MAX_BUFFERS, MAX_AXES = 4096, 16

# The bounds keep a peer's layout inside 64-bit arithmetic.
Size = Annotated[int, Meta(ge=1, lt=2**31)]
Offset = Annotated[int, Meta(ge=0, lt=2**62)]


class Axis(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A named axis. Its stride is in bytes."""

    name: str
    size: Size
    stride: Offset


class Buffer(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """One role of one layer. An element is at `address` plus each index times its stride."""

    layer: int
    role: str
    dtype: str
    itemsize: Size
    address: Offset
    page_stride: Offset
    token_stride: Offset
    axes: Annotated[tuple[Axis, ...], Meta(max_length=MAX_AXES)]

    def __post_init__(self) -> None:
        if len(self.shape) < len(self.axes):
            raise ValueError(f"{self.name} names an axis twice")

    @property
    def name(self) -> str:
        return f"layer {self.layer} {self.role}"

    @property
    def token_bytes(self) -> int:
        return self.itemsize * math.prod(axis.size for axis in self.axes)

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis within a token, whatever their order in memory."""
        return dict(sorted((axis.name, axis.size) for axis in self.axes))


class Layout(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Buffers that share one page table.

    `regions` are the address and length of each allocation that holds them. A range never spans
    two, even adjacent ones, because a transport registers each by itself.
    """

    pages: Size
    page_tokens: Size
    buffers: Annotated[tuple[Buffer, ...], Meta(min_length=1, max_length=MAX_BUFFERS)]
    regions: Annotated[
        tuple[tuple[Offset, Offset], ...], Meta(min_length=1, max_length=MAX_BUFFERS)
    ]

    @property
    def page_bytes(self) -> int:
        return self.page_tokens * sum(buffer.token_bytes for buffer in self.buffers)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def positions(self, start: int, stop: int) -> slice:
        """The entries of a page table that hold the tokens `[start, stop)`."""
        first = start // self.page_tokens
        return slice(first, self.pages_for(stop) if stop > start else first)
