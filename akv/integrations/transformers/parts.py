"""What a transformers model caches, found by running it on one token."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel, cache_utils

from akv.errors import LayoutError

# Matched exactly: a subclass keeps something more, which would be left behind.
_KINDS = {
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
}


class Part(NamedTuple):
    """One tensor of one cache layer.

    Attributes:
        kind: "key" or "value", which are kept for each token, or "conv" or "recurrent" state.
        slot: Which of the layer's states of that kind it is.
        shape: That of one token, or of one request's state.
    """

    layer: int
    kind: str
    slot: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    window: int | None = None

    @property
    def is_state(self) -> bool:
        return self.kind not in ("key", "value")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Survey:
    """The layers of a model's cache and their parts. A config has too many spellings to tell.

    Raises:
        LayoutError: The model caches nothing, or something that cannot be paged.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        with torch.inference_mode():
            probe = torch.zeros((1, 1), dtype=torch.long, device=model.device)
            past: Any = getattr(model(probe, use_cache=True), "cache", None)
        if past is None:
            raise LayoutError(f"{type(model).__name__} cannot be paged: it returns no cache")
        found = {type(past)} - {DynamicCache} or {type(layer) for layer in past.layers}
        if unknown := sorted(kind.__name__ for kind in found - _KINDS):
            raise LayoutError(
                f"{type(model).__name__} cannot be paged: its cache has {', '.join(unknown)}, and "
                "only a DynamicCache of full attention, sliding windows and state is supported"
            )
        self._layers = list(past.layers)
        self.layers = len(self._layers)
        self.parts = [part for entry in enumerate(self._layers) for part in _parts(*entry)]
        if not self.parts:
            raise LayoutError(f"{type(model).__name__} cannot be paged: its cache stays empty")

    def empty_layers(self) -> list[Any]:
        return [
            type(layer)(
                sliding_window=getattr(layer, "sliding_window", None),
                number_of_states=getattr(layer, "number_of_states", 1),
            )
            for layer in self._layers
        ]


def states_of(layer: Any, kind: str) -> dict[int, Any]:
    return getattr(layer, f"{kind}_states", {})


def _parts(number: int, layer: Any) -> Iterator[Part]:
    if getattr(layer, "keys", None) is not None:
        window = getattr(layer, "sliding_window", None)
        for kind, tensor in ("key", layer.keys), ("value", layer.values):
            if tensor.ndim != 4 or tensor.shape[::2] != (1, 1):
                raise LayoutError(
                    f"layer {number} cannot be paged: after one token its {kind}s have shape "
                    f"{tuple(tensor.shape)}, not (1, heads, 1, dim)"
                )
            yield Part(number, kind, 0, tuple(tensor.shape[1::2]), tensor.dtype, window)
    for kind in "conv", "recurrent":
        for slot, state in states_of(layer, kind).items():
            if state is not None:
                yield Part(number, kind, slot, tuple(state.shape[1:]), state.dtype)
