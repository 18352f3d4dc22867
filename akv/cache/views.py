"""One buffer as a tensor with named axes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from akv.cache.layout import UNSHARDED, Axis, Buffer, Subpage, TokenShard
from akv.cache.reservation import Reservation

ROLES = ("key", "value")


@dataclass(frozen=True)
class View:
    """The tensor of one buffer, with what its `Buffers` said about it.

    Until `unbind` has been called, a view may still hold several layers, or both keys and values.
    """

    layer: int
    role: str
    tensor: torch.Tensor
    axes: tuple[str, ...]
    shards: Mapping[str, tuple[int, int]] | None  # this is `None` if `Buffers` was given no shards
    format: str
    reservation: Reservation | None
    interleave: int | None
    tokens_per_row: int
    optional: bool

    def __str__(self) -> str:
        return f"layer {self.layer} {self.role}"

    def size(self, axis: str) -> int:
        return self.tensor.shape[self.axes.index(axis)]

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.tensor.itemsize for stride in self.tensor.stride())

    @property
    def page_stride(self) -> int:
        return self.strides[self.axes.index("page")]

    @property
    def own_tokens(self) -> int:
        """How many tokens this rank has in each page. There must be a token axis."""
        subpages = self.size("subpage") if "subpage" in self.axes else 1
        return subpages * self.size("token") * self.tokens_per_row

    @property
    def token_shard(self) -> tuple[int, int, int]:
        """This rank's `TokenShard`, counted in tokens. There must be a token axis."""
        run = self.interleave or self.own_tokens
        first, total = (self.shards or {}).get("token", (0, run))
        return first, run, total

    @property
    def page_tokens(self) -> int | None:
        """How many tokens of a request one page spans over all ranks, if a token axis shows it."""
        if "token" not in self.axes:
            return None
        _, run, total = self.token_shard
        return self.own_tokens // run * total

    @property
    def start(self) -> int:
        return self.tensor.data_ptr()

    @property
    def stop(self) -> int:
        steps = zip(self.tensor.shape, self.strides, strict=True)
        return self.start + sum((size - 1) * step for size, step in steps) + self.tensor.itemsize

    def unbind(self) -> Iterator["View"]:
        """Take the view apart along its `layer` and `kv` axes."""
        axis = next((name for name in self.axes if name in ("layer", "kv")), None)
        if axis is None:
            yield self
            return
        rest = tuple(name for name in self.axes if name != axis)
        for index, tensor in enumerate(self.tensor.unbind(self.axes.index(axis))):
            part = replace(self, tensor=tensor, axes=rest)
            if axis == "layer":
                yield from replace(part, layer=self.layer + index).unbind()
            else:
                yield from replace(part, role=f"{ROLES[index]} {self.role}".strip()).unbind()

    def describe(self) -> Buffer:
        axes = {
            name: Axis(name, size, stride, *(self.shards or {}).get(name, (0, size)))
            for name, size, stride in zip(self.axes, self.tensor.shape, self.strides, strict=True)
        }
        token_stride, subpage = _strides(axes.pop("token", None), axes.pop("subpage", None))
        return Buffer(
            layer=self.layer,
            role=self.role,
            dtype=str(self.tensor.dtype).removeprefix("torch."),
            format=self.format,
            itemsize=self.tensor.itemsize,
            address=self.start,
            page_stride=axes.pop("page").stride,
            token_stride=token_stride,
            # An axis of one index says nothing, and engines differ on whether they keep it.
            axes=tuple(axis for axis in axes.values() if axis.total > 1),
            tokens_per_row=self.tokens_per_row,
            shard=self._shard(),
            subpage=subpage,
            optional=self.optional,
        )

    def _shard(self) -> TokenShard:
        if "token" not in self.axes:
            return UNSHARDED
        first, run, total = (tokens // self.tokens_per_row for tokens in self.token_shard)
        return UNSHARDED if run == total else TokenShard(first, run, total)


def _strides(token: Axis | None, subpage: Axis | None) -> tuple[int | None, Subpage | None]:
    """Return the stride of a page's rows, and a `Subpage` if they are not evenly spaced."""
    if token is None:
        return None, None
    if subpage is None or subpage.size == 1 or subpage.stride == token.size * token.stride:
        return token.stride, None
    if token.size == 1:
        return subpage.stride, None
    return token.stride, Subpage(token.size, subpage.stride)
