"""Reading buffers out of an engine's tensors, and checking that they form a cache."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from akv.cache.layout import MAX_AXES, MAX_BUFFERS, Axis, Buffer, Layout
from akv.errors import LayoutError

Layers = torch.Tensor | Sequence[torch.Tensor] | Sequence[Sequence[torch.Tensor]]

_ROLES = ("key", "value")
_OVERLAP_WORK = 1_000_000  # deciding overlap exactly is NP-hard; real layouts take a few steps


@dataclass(frozen=True)
class View:
    """One buffer as a tensor with named axes."""

    layer: int
    role: str
    tensor: torch.Tensor
    axes: tuple[str, ...]

    def __str__(self) -> str:
        return f"layer {self.layer} {self.role}"

    def size(self, axis: str) -> int:
        return self.tensor.shape[self.axes.index(axis)]

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.tensor.itemsize for stride in self.tensor.stride())

    @property
    def start(self) -> int:
        return self.tensor.data_ptr()

    @property
    def stop(self) -> int:
        steps = zip(self.tensor.shape, self.strides, strict=True)
        return self.start + sum((size - 1) * step for size, step in steps) + self.tensor.itemsize

    def flat(self) -> torch.Tensor:
        """Every byte from the first element to the last, gaps included."""
        storage = self.tensor.untyped_storage()
        empty = torch.empty(0, dtype=torch.uint8, device=self.tensor.device)
        return empty.set_(storage, self.start - storage.data_ptr(), (self.stop - self.start,), (1,))


def split(layers: Layers, axes: str, first_layer: int) -> list[View]:
    """Take tensors apart along their `layer` and `kv` axes."""
    if not isinstance(axes, str):
        raise LayoutError(f"axes must be a string such as 'kv page token head dim', not {axes!r}")
    names = tuple(axes.split())
    if len(set(names)) < len(names) or not {"page", "token"} <= set(names):
        raise LayoutError(f"axes {axes!r} must name 'page' and 'token', and no axis twice")
    entries = layers if isinstance(layers, Iterable) and not torch.is_tensor(layers) else [layers]
    views: list[View] = []
    for entry in entries:
        layer = views[-1].layer + 1 if views else first_layer
        roles: list[tuple[str, Any]]
        if isinstance(entry, Sequence) and len(entry) == 2 and "kv" not in names:
            roles = list(zip(_ROLES, entry, strict=True))
        else:
            roles = [("latent", entry)]
        for role, tensor in roles:
            _check_tensor(tensor, names, layer)
            views.extend(_unbind(View(layer, role, tensor, names)))
    if not views:
        raise LayoutError("a cache needs at least one tensor")
    return sorted(views, key=lambda view: (view.layer, view.role))


def describe(views: Sequence[View]) -> Layout:
    """Return the layout of `views`, or raise `LayoutError` if they cannot share a page table."""
    first = views[0]
    if len(views) > MAX_BUFFERS or len(first.axes) > MAX_AXES:
        raise LayoutError(f"a cache may have at most {MAX_BUFFERS} buffers and {MAX_AXES} axes")
    for view in views:
        for axis in "page", "token":
            if view.size(axis) != first.size(axis):
                raise LayoutError(
                    f"the {axis} axis has size {first.size(axis)} in {first} "
                    f"and {view.size(axis)} in {view}"
                )
        if view.tensor.device != first.tensor.device:
            raise LayoutError(
                f"{first} is on {first.tensor.device} and {view} on {view.tensor.device}: "
                "a cache lives on one device"
            )
    name, count = Counter(map(str, views)).most_common(1)[0]
    if count > 1:
        raise LayoutError(f"{name} is given twice: keys and values must have the same layers")
    _check_disjoint(views)
    buffers = tuple(map(_buffer, views))
    return Layout(first.size("page"), first.size("token"), buffers, _regions(views))


def _check_tensor(tensor: object, axes: tuple[str, ...], layer: int) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise LayoutError(
            f"layer {layer} is a {type(tensor).__name__}: expected a tensor, "
            "or a (key, value) pair of tensors without a 'kv' axis"
        )
    shape = tuple(tensor.shape)
    if len(shape) != len(axes):
        raise LayoutError(f"layer {layer} has shape {shape}, which does not fit the axes {axes}")
    if tensor.layout != torch.strided or tensor.is_meta or 0 in shape:
        raise LayoutError(f"layer {layer} is empty, sparse or a meta tensor: it has no pages")
    if "kv" in axes and shape[axes.index("kv")] != len(_ROLES):
        raise LayoutError(f"the kv axis of layer {layer} must have size 2: shape {shape}, {axes}")


def _unbind(view: View) -> Iterator[View]:
    axis = next((name for name in view.axes if name in ("layer", "kv")), None)
    if axis is None:
        yield view
        return
    rest = tuple(name for name in view.axes if name != axis)
    for index, part in enumerate(view.tensor.unbind(view.axes.index(axis))):
        if axis == "layer":
            yield from _unbind(View(view.layer + index, view.role, part, rest))
        else:
            yield from _unbind(View(view.layer, _ROLES[index], part, rest))


def _buffer(view: View) -> Buffer:
    axes = {axis.name: axis for axis in map(Axis, view.axes, view.tensor.shape, view.strides)}
    return Buffer(
        layer=view.layer,
        role=view.role,
        dtype=str(view.tensor.dtype).removeprefix("torch."),
        itemsize=view.tensor.itemsize,
        address=view.start,
        page_stride=axes.pop("page").stride,
        token_stride=axes.pop("token").stride,
        axes=tuple(axes.values()),
    )


def _regions(views: Sequence[View]) -> tuple[tuple[int, int], ...]:
    extents: dict[int, tuple[int, int]] = {}
    for view in views:
        storage = view.tensor.untyped_storage().data_ptr()
        start, stop = extents.get(storage, (view.start, view.stop))
        extents[storage] = min(start, view.start), max(stop, view.stop)
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(extents.values()):
        if merged and start < merged[-1][1]:  # storages can be windows on one allocation
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return tuple((start, stop - start) for start, stop in merged)


def _check_disjoint(views: Sequence[View]) -> None:
    reaching: list[tuple[int, View, NDArray[np.void]]] = []
    for view in sorted(views, key=lambda view: view.start):
        reach = view.tensor.itemsize
        for stride, size in sorted(zip(view.strides, view.tensor.shape, strict=True)):
            if size > 1 and stride < reach:
                raise LayoutError(f"{view} overlaps itself: is it an expanded or unfolded tensor?")
            reach += (size - 1) * stride
        start, outline = view.start, _outline(view)
        reaching = [entry for entry in reaching if entry[0] > start]
        for _, other, other_outline in reaching:
            if np.may_share_memory(outline, other_outline, _OVERLAP_WORK):  # type: ignore[arg-type]
                raise LayoutError(f"{other} and {view} overlap in memory")
        reaching.append((view.stop, view, outline))


def _outline(view: View) -> NDArray[np.void]:
    """An array with the view's addresses. It is never read, so they may be a device's."""
    interface = {
        "version": 3,
        "data": (view.start, True),
        "typestr": f"|V{view.tensor.itemsize}",
        "shape": tuple(view.tensor.shape),
        "strides": view.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
