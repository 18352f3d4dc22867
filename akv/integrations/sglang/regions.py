"""The memory that SGLang asks a transfer back end to move, which it gives as addresses."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

KV = "kv"
"""The kind of the regions that follow a request's own pages. Other kinds are `StateType` values."""

# SGLang lists these apart, but a request has the same indices in them as in another kind.
_FOLLOWS = {
    "block_scale": KV,
    "block_scale_swa": "swa",
    "dsa": KV,
    "minimax_dense_kv": KV,
    "minimax_index_k": KV,
    "qsa_compressed": KV,
}
# Every tensor-parallel rank has all of these.
_REPLICATED = {"minimax_index_k", "qsa_compressed", "qsa_pending", "request_row"}


class PoolRegion(NamedTuple):
    """An array of `items` that one of SGLang's lists of indices addresses."""

    kind: str
    address: int
    items: int
    item_bytes: int
    layer: int | None  # SGLang does not always say
    replicated: bool

    @property
    def follows(self) -> str:
        """The kind whose indices address it."""
        return _FOLLOWS.get(self.kind, self.kind)

    def __str__(self) -> str:
        layer = "" if self.layer is None else f" of layer {self.layer}"
        return f"a {self.kind!r} buffer{layer} with items of {self.item_bytes} bytes"


def regions_of(args: Any) -> list[PoolRegion]:
    """List the regions of a `KVArgs`, but for the empty ones that stand in for skipped layers."""
    pages = args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens
    regions = list(_regions(KV, zip(*pages, strict=True), args.kv_layer_ids, []))
    for n, kind in enumerate(args.state_types):
        states = args.state_data_ptrs[n], args.state_data_lens[n], args.state_item_lens[n]
        layers, widths = args.state_layer_ids[n], args.state_dim_per_tensor[n]
        regions += _regions(kind.value, zip(*states, strict=True), layers, widths)
    return regions


def _regions(
    kind: str, arrays: Iterable[tuple[int, ...]], layers: Sequence[int], widths: Sequence[int]
) -> Iterator[PoolRegion]:
    """`widths` are those of the axes that ranks divide, with 0 where there is no such axis."""
    for (address, size, item), layer, width in zip_longest(arrays, layers, widths):
        if size:
            yield PoolRegion(
                kind, address, size // item, item, layer, kind in _REPLICATED or width == 0
            )


class Tensors:
    """The tensors that some of SGLang's objects hold, to find the one behind an address."""

    def __init__(self, *owners: Any) -> None:
        self._tensors: list[torch.Tensor] = []
        self._seen: set[int] = set()
        for owner in filter(None, owners):
            self._collect(vars(owner))

    def view(self, region: PoolRegion) -> torch.Tensor | None:
        """Return the region with a row for each item, if it lies within one of the tensors."""
        size = region.items * region.item_bytes
        for tensor in self._tensors:
            start = region.address - tensor.data_ptr()
            if 0 <= start <= tensor.nbytes - size:
                first, count = start // tensor.itemsize, size // tensor.itemsize
                return tensor.view(-1)[first : first + count].view(region.items, -1)
        return None

    def _collect(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._tensors += [value] if value.is_contiguous() else []
        elif isinstance(value, list | tuple | dict):
            for each in value.values() if isinstance(value, dict) else value:
                self._collect(each)
        elif type(value).__module__.startswith("sglang.srt.mem_cache."):
            for each in getattr(value, "__dict__", {}).values():
                self._collect(each)
