"""A paged KV cache for a transformers model, whose own cache is one tensor per layer."""

from collections.abc import Sequence

import torch
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from akv.cache.cache import Cache
from akv.errors import LayoutError


class PagedKV:
    """Pages shaped for `model`, and copies between them and the model's own cache.

    Attributes:
        cache: The pages, for a `Runtime` and a `PagePool`.

    Raises:
        LayoutError: The model has layers other than full attention.
    """

    def __init__(self, model: PreTrainedModel, pages: int, page_tokens: int = 16) -> None:
        # One token shows the shapes more reliably than the many spellings of a config do.
        with torch.inference_mode():
            probe = torch.zeros((1, 1), dtype=torch.long, device=model.device)
            past = getattr(model(probe, use_cache=True), "cache", None)
        kinds = {type(layer) for layer in getattr(past, "layers", [past])}
        if past is None or kinds != {DynamicLayer}:
            names = ", ".join(sorted(kind.__name__ for kind in kinds))
            raise LayoutError(
                f"only full attention can be paged, and this model's cache is {names}"
            )
        self._layers = [
            [
                part.new_zeros((pages, page_tokens, part.shape[1], part.shape[3]))
                for part in (layer.keys, layer.values)
            ]
            for layer in past.layers
        ]
        self.cache = Cache.from_tensors(self._layers, axes="page token head dim")

    def store(self, past: DynamicCache, pages: Sequence[int]) -> None:
        """Copy the cache of one sequence into `pages`."""
        where = self._locate(pages, past.get_seq_length())
        for (keys, values), layer in zip(self._layers, past.layers, strict=True):
            keys[where] = layer.keys[0].transpose(0, 1)
            values[where] = layer.values[0].transpose(0, 1)

    def load(self, pages: Sequence[int], tokens: int) -> DynamicCache:
        """Return the first `tokens` tokens in `pages` as a cache that the model can continue."""
        where, past = self._locate(pages, tokens), DynamicCache()
        for index, layer in enumerate(self._layers):
            keys, values = (part[where].transpose(0, 1)[None] for part in layer)
            past.update(keys, values, index)
        return past

    def _locate(self, pages: Sequence[int], tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        positions, size = torch.arange(tokens), self.cache.page_tokens or 1
        return torch.as_tensor(pages)[positions // size], positions % size
