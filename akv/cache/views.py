"""One buffer as a tensor with named axes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from akv.cache.layout import Axis, Buffer
from akv.cache.reservation import Reservation

ROLES = ("key", "value")


@dataclass(frozen=True)
class View:
    layer: int
    role: str
    tensor: torch.Tensor
    axes: tuple[str, ...]
    shards: Mapping[str, tuple[int, int]] | None  # none if its owner has not said
    format: str
    reservation: Reservation | None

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
    def start(self) -> int:
        return self.tensor.data_ptr()

    @property
    def stop(self) -> int:
        steps = zip(self.tensor.shape, self.strides, strict=True)
        return self.start + sum((size - 1) * step for size, step in steps) + self.tensor.itemsize

    def flat(self) -> torch.Tensor:
        """Every byte from the first element to the last, to index by offset. Not all are ours."""
        storage = self.tensor.untyped_storage()
        empty = torch.empty(0, dtype=torch.uint8, device=self.tensor.device)
        return empty.set_(storage, self.start - storage.data_ptr(), (self.stop - self.start,), (1,))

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
        return Buffer(
            layer=self.layer,
            role=self.role,
            dtype=str(self.tensor.dtype).removeprefix("torch."),
            format=self.format,
            itemsize=self.tensor.itemsize,
            address=self.start,
            page_stride=axes.pop("page").stride,
            token_stride=axes.pop("token").stride if "token" in axes else None,
            # An axis of one index says nothing, and engines differ on whether they keep it.
            axes=tuple(axis for axis in axes.values() if axis.total > 1),
        )
