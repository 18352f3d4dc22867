"""What a transformers model caches, found by running it on one token."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel, cache_utils

from akv.errors import LayoutError
from akv.integrations.transformers.watched import WatchedCache, cache_argument

# These classes are matched exactly, because a subclass may keep more state, which would not be
# moved. Some releases of transformers lack some of them.
_KINDS = {
    getattr(cache_utils, name, None)
    for name in (
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "DynamicCompressedLayer",
        "DynamicSlidingWindowCompressedLayer",
        "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
        "DummyLayer",
    )
}
# Where a layer keeps each kind of state.
_STATES = {"conv": "conv_states", "recurrent": "recurrent_states", "tail": "compression_tails"}


class LayerPart(NamedTuple):
    """One tensor of one cache layer.

    Attributes:
        kind: "key" or "value", which have a row for each token. "compressed", such as a sparse
            indexer's keys, where a row may stand for several. Or state: "conv", "recurrent", or
            the "tail" of tokens from which the next compressed row will be made.
        slot: Which of the layer's tensors of that kind it is.
        shape: That of one row, or of one request's state.
    """

    layer: int
    kind: str
    slot: int | str
    shape: tuple[int, ...]
    dtype: torch.dtype
    window: int | None = None
    tokens_per_row: int = 1

    @property
    def is_state(self) -> bool:
        return self.kind in _STATES

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class CacheSurvey:
    """The layers of a model's cache and their parts.

    They are found by running the model, because configs describe them in too many different ways.

    Raises:
        LayoutError: The model caches nothing, or something that cannot be paged.
    """

    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel) -> None:
        probe = torch.zeros((1, 1), dtype=torch.long, device=model.device)
        self.argument = cache_argument(model)
        past: Any = getattr(model(probe, use_cache=True), self.argument, None)
        if past is None:
            raise LayoutError(f"{type(model).__name__} cannot be paged: it returns no cache")
        found = {type(past)} - {DynamicCache} or {type(layer) for layer in past.layers}
        if unknown := sorted(kind.__name__ for kind in found - _KINDS):
            raise LayoutError(
                f"{type(model).__name__} cannot be paged: its cache has {', '.join(unknown)}, and "
                "only a DynamicCache of full attention, sliding windows, state and (from "
                "transformers 5.26 on) sparse or compressed attention is supported"
            )
        self._layers = list(past.layers)
        self.layers = len(self._layers)
        watched = WatchedCache(self.empty_layers())
        if any(hasattr(layer, "compressed_states") for layer in self._layers):
            model(probe, use_cache=True, **{self.argument: watched})  # only an update shows sizes
        self.parts = [
            part
            for number, layer in enumerate(self._layers)
            for part in _parts(number, layer, watched.tokens_per_row)
        ]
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


def states_of(layer: Any, kind: str) -> dict[int | str, Any]:
    return getattr(layer, _STATES[kind], {})


def _parts(
    number: int, layer: Any, tokens_per_row: Mapping[tuple[int, str], int]
) -> Iterator[LayerPart]:
    if getattr(layer, "keys", None) is not None:
        window = getattr(layer, "sliding_window", None)
        for kind, tensor in ("key", layer.keys), ("value", layer.values):
            if tensor.ndim != 4 or tensor.shape[::2] != (1, 1):
                raise LayoutError(
                    f"layer {number} cannot be paged: after one token its {kind}s have shape "
                    f"{tuple(tensor.shape)}, not (1, heads, 1, dim)"
                )
            if kind == "key" or tensor.numel():  # latent attention without RoPE has empty values
                yield LayerPart(number, kind, 0, tuple(tensor.shape[1::2]), tensor.dtype, window)
    for name, rows in getattr(layer, "compressed_states", {}).items():
        size = tokens_per_row[number, name]
        yield LayerPart(number, "compressed", name, tuple(rows.shape[2:]), rows.dtype, None, size)
    for kind in _STATES:
        for slot, state in states_of(layer, kind).items():
            if state is not None:
                yield LayerPart(number, kind, slot, tuple(state.shape[1:]), state.dtype)
