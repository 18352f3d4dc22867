"""Real models' pages in a pool: as a cache for akv, and as fragments for other libraries."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import akv
from akv.cli.bench.workload import Workload

_DTYPE = torch.bfloat16
_HEADS = 8
_RECEIVED_HEAD = 1  # the second of a sender's two


class ModelShape(NamedTuple):
    """The shape of one rank's cache for a model.

    Attributes:
        axes: The sizes of one layer's tensor on the receiver, in the order of memory. The number
            of pages is a placeholder, which the size of the pool replaces.
        whole: How many of the last axes are contiguous on both sides, and so make a fragment.
        sender_heads: How many heads the sender has. The receiver takes one of them.
    """

    layers: int
    axes: dict[str, int]
    whole: int
    sender_heads: int = 1

    @property
    def fragment_bytes(self) -> int:
        return _DTYPE.itemsize * math.prod(list(self.axes.values())[-self.whole :])

    @property
    def page_bytes(self) -> int:
        return _DTYPE.itemsize * self.layers * math.prod(self.axes.values())

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.axes["token"])

    def cache(self, memory: torch.Tensor, *, sends: bool) -> akv.Cache:
        shape = self._shape(memory.nbytes, sends)
        layers = memory.view(_DTYPE)[: math.prod(shape)].view(shape).unbind()
        first_head = 0 if sends and self.sender_heads > 1 else _RECEIVED_HEAD
        shards = {"head": (first_head, _HEADS)} if "head" in self.axes else {}
        return akv.Cache.from_tensors(list(layers), " ".join(self.axes), shards=shards)

    def draw(
        self, total_bytes: int, seed: int, pool_bytes: int
    ) -> tuple[list[NDArray[np.int64]], Workload]:
        """Return the sender's and the receiver's page tables, and the fragments in those pages."""
        rng, names = np.random.default_rng(seed), ["layer", *self.axes]
        count = min(max(1, total_bytes // self.page_bytes), self._pages(pool_bytes, sends=True))
        tables, places = [], []
        for sends in True, False:
            tables.append(rng.choice(self._pages(pool_bytes, sends), count, replace=False))
            shape = self._shape(pool_bytes, sends)[: -self.whole]
            numbers = np.arange(math.prod(shape)).reshape(shape)
            numbers = numbers.take(tables[-1], names.index("page"))
            if sends and self.sender_heads > 1:
                numbers = numbers.take([_RECEIVED_HEAD], names.index("head"))
            places.append(numbers.ravel())
        return tables, Workload(self.fragment_bytes, *places)

    def _pages(self, pool_bytes: int, sends: bool) -> int:
        return pool_bytes // (self.page_bytes * (self.sender_heads if sends else 1))

    def _shape(self, pool_bytes: int, sends: bool) -> list[int]:
        ours = {"page": self._pages(pool_bytes, sends), "head": self.sender_heads if sends else 1}
        return [self.layers, *(ours.get(name, size) for name, size in self.axes.items())]


_TOKEN_MAJOR = {"kv": 2, "page": 1, "token": 16, "head": 1, "dim": 128}
_HEAD_MAJOR = {"kv": 2, "page": 1, "head": 1, "token": 16, "dim": 128}

LLAMA_70B = "Llama-70B, TP8 to TP8"

MODELS = {
    LLAMA_70B: ModelShape(80, _TOKEN_MAJOR, whole=3),
    "Llama-70B, TP4 to TP8, head-major": ModelShape(80, _HEAD_MAJOR, whole=2, sender_heads=2),
    "Llama-70B, TP4 to TP8, token-major": ModelShape(80, _TOKEN_MAJOR, whole=1, sender_heads=2),
    "DeepSeek MLA": ModelShape(61, {"page": 1, "token": 64, "dim": 576}, whole=2),
}
