"""How a cache's views lie in memory: in which allocations, and whether any two collide."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from akv.cache.layout import Span
from akv.cache.views import View
from akv.errors import LayoutError

_OVERLAP_WORK = 1_000_000  # deciding overlap exactly is NP-hard; real layouts take a few steps


def allocations(views: Iterable[View]) -> list[Span]:
    """Return the addresses that `views` reach in each allocation, in order."""
    extents: dict[int, Span] = {}
    for view in views:
        storage = view.tensor.untyped_storage().data_ptr()
        start, stop = extents.get(storage, (view.start, view.stop))
        extents[storage] = min(start, view.start), max(stop, view.stop)
    merged: list[Span] = []
    for start, stop in sorted(extents.values()):
        if merged and start < merged[-1][1]:  # storages can be windows on one allocation
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def check_disjoint(views: Iterable[View], share_pages: Callable[[View, View], bool]) -> None:
    """Raise if two views overlap in memory.

    Views whose groups `share_pages` may overlap, but only where their page numbers are equal.
    """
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
                if not share_pages(other, view):
                    raise LayoutError(f"{other} and {view} overlap in memory")
                if not _page_for_page(other, view):
                    raise LayoutError(f"{other} and {view} overlap in pages of different numbers")
        reaching.append((view.stop, view, outline))


def _page_for_page(first: View, second: View) -> bool:
    """Whether each page of one view can overlap only the same page of the other."""
    if first.start == second.start and _outline_of(first) == _outline_of(second):
        return first.axes.index("page") == second.axes.index("page")
    stride, later_pages = first.page_stride, first.size("page") - 1
    reach = max(first.stop, second.stop) - later_pages * stride - first.start
    return second.page_stride == stride and reach <= stride


def _outline_of(view: View) -> dict[str, object]:
    shape, size = tuple(view.tensor.shape), view.tensor.itemsize
    return {"typestr": f"|V{size}", "shape": shape, "strides": view.strides}


def _outline(view: View) -> NDArray[np.void]:
    """Return an array with the view's addresses. It is never read, so they may be on a GPU."""
    interface = {"version": 3, "data": (view.start, True), **_outline_of(view)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
