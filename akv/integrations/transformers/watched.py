"""Running a transformers model, and seeing what it puts into its cache."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

_NAMES = "cache", "past_key_values", "cache_params"


def cache_argument(model: PreTrainedModel) -> str:
    """Return the name under which `model` takes and returns its cache.

    It depends on the model and on the release of transformers.
    """
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in _NAMES if name in parameters), _NAMES[0])


class WatchedCache(DynamicCache):  # type: ignore[misc]
    """A cache that shows `watcher` each update: the layer's index, and tensors by kind and slot.

    Keys and values are only the new ones, before a window can drop any. Compressed rows are all of
    them, from the first token on.

    Attributes:
        tokens_per_row: Of the compressed rows that it has seen, by layer and slot.
    """

    watcher: Callable[[int, dict[tuple[str, int | str], torch.Tensor]], None] | None = None

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.layers = layers
        self.tokens_per_row: dict[tuple[int, str], int] = {}

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self.watcher:
            new = {"key": key_states, "value": value_states}
            self.watcher(layer_idx, {(kind, 0): new[kind][0].transpose(0, 1) for kind in new})
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def update_compressed_states(
        self,
        states: Any,
        layer_idx: int,
        attention_mask: Any,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        rows = super().update_compressed_states(
            states, layer_idx, attention_mask, query_length, group_size, name, *args, **kwargs
        )
        self.tokens_per_row[layer_idx, name] = group_size
        if self.watcher:
            self.watcher(layer_idx, {("compressed", name): rows[0]})
        return rows
