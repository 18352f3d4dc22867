"""Caches in any axis order, with an oracle that knows nothing of the planner."""

import numpy as np
import torch

import akv
from tests.support import devices

AXES = "kv page token head dim"
SCOPE = akv.Scope(model="toy", revision="1")
POISON = -1


class Kv:
    """A cache of int32 elements. `logical` views each layer as (kv, page, token, head, dim)."""

    def __init__(
        self,
        pages=64,
        page_tokens=8,
        layers=2,
        heads=2,
        dim=8,
        axes=AXES,
        first_layer=0,
        pad=0,
        device=None,
    ):
        sizes = {"kv": 2, "page": pages, "token": page_tokens, "head": heads, "dim": dim}
        sizes["layer"], names = layers, axes.split()
        shape, device = [sizes[name] for name in names], device or devices.device()
        self.storage = [
            torch.full([*shape[:-1], shape[-1] + pad], POISON, dtype=torch.int32, device=device)
            for _ in range(1 if "layer" in names else layers)
        ]
        tensors = [tensor[..., : shape[-1]] for tensor in self.storage]
        self.cache = akv.Cache.from_tensors(tensors, axes, first_layer=first_layer)
        if "layer" in names:
            tensors = tensors[0].unbind(names.index("layer"))
            names.remove("layer")
        order = [names.index(name) for name in AXES.split()]
        self.logical = [devices.indexable(tensor.permute(order)) for tensor in tensors]
        self.page_tokens, self.first_layer = page_tokens, first_layer

    def fill(self, pages, tokens, salt=0, layers=None):
        """Write what a request with this salt holds. `layers` counts from this cache's first."""
        where = self._locate(pages, 0, tokens)
        for index in range(len(self.logical)) if layers is None else layers:
            layer = self.logical[index]
            layer[where] = devices.like(layer, self._values(index, 0, tokens, salt))

    def holds(self, pages, tokens, salt=0, have=0, layers=None):
        where = self._locate(pages, have, tokens)
        return all(
            np.array_equal(
                devices.as_array(self.logical[index][where]),
                self._values(index, have, tokens, salt),
            )
            for index in (range(len(self.logical)) if layers is None else layers)
        )

    def written(self):
        """How many bytes are not poison, padding included."""
        return 4 * sum(
            np.count_nonzero(devices.as_array(tensor) != POISON) for tensor in self.storage
        )

    def poison(self, pages):
        for layer in self.logical:
            layer[:, pages] = POISON

    def poisoned(self, pages):
        return all((layer[:, pages] == POISON).all() for layer in self.logical)

    def bytes_of(self, tokens):
        return tokens * self.cache.page_bytes // self.page_tokens

    def _locate(self, pages, start, stop):
        page, token = np.divmod(np.arange(start, stop), self.page_tokens)
        return slice(None), np.asarray(pages, dtype=int)[page], token

    def _values(self, index, start, stop, salt):
        """Distinct for each element of a request, and never poison."""
        _, _, _, heads, dim = self.logical[index].shape
        kv, token, head, element = np.ogrid[:2, start:stop, :heads, :dim]
        number = (((token * 16 + self.first_layer + index) * 2 + kv) * heads + head) * dim + element
        return ((number + salt * 1_000_003) % 2**31).astype(np.int32)


def scattered(kv, tokens, seed=0):
    """A page table at random places in `kv`."""
    count = -(-tokens // kv.page_tokens)
    return np.random.default_rng(seed).choice(kv.cache.pages, count, replace=False).tolist()
