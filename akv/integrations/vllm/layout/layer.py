"""One layer's cache on one rank, and the name by which all ranks of both engines know it."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import torch
from vllm import distributed

import akv
from akv.integrations.vllm import scope

_MAX_NAME = 64  # of a role or a format


@dataclass(frozen=True)
class Layer:
    config: Any
    name: str
    spec: Any
    tensor: torch.Tensor  # (kernel block, head, row, content), as vLLM gives it to a connector
    blocks: int

    @property
    def module(self) -> Any:
        return self.config.compilation_config.static_forward_context[self.name]

    @property
    def number(self) -> int:
        found = re.search(r"\b\d+\b", self.name)
        return int(found[0]) if found else 0

    @property
    def tensor_parallel(self) -> tuple[int, int]:
        """This rank's place among those that divide the model's heads, and their number."""
        size = self.config.parallel_config.tensor_parallel_size
        return distributed.get_tensor_model_parallel_rank(), size

    @property
    def pages(self) -> torch.Tensor:
        """The cache as (block, kernel block, head, row, content)."""
        whole, bound = self.tensor, self.module.kv_cache
        # Where several layers are packed into each block, only the layer's own view of the cache
        # shows how its kernels split a block, and how they spread the block's padding.
        if torch.is_tensor(bound) and bound.ndim > 2 and len(bound) > len(whole):
            rows, content = bound[0].numel() // whole.size(3), whole.size(3)
            shape = self.blocks, whole.size(2) // rows, 1, rows, content
            return whole.as_strided(shape, (whole.stride(0), bound.stride(0), *whole.stride()[1:]))
        return torch.unflatten(whole, 0, (self.blocks, -1))

    def describe(
        self, tensor: torch.Tensor, axes: str, *, part: str = "", tag: str = "", **options: Any
    ) -> akv.Buffers:
        """Describe `tensor`, which is all of this layer's cache or the named `part` of it.

        A drafter's layers move only if the peer has the same drafter, and it need not have any.
        """
        draft = self.module.is_draft_layer
        pattern = re.sub(r"\b\d+\b", "*", self.name, count=1)
        role = f"{scope.drafter_of(self.config) if draft else ''} {pattern} {part}"
        return akv.Buffers(
            {self.number: tensor},
            axes,
            role=_short(role),
            format=_short(tag),
            optional=draft,
            **options,
        )


def _short(text: str) -> str:
    """Fit a name to akv's limit, and keep different names apart."""
    if len(text := " ".join(text.split())) <= _MAX_NAME:
        return text
    return f"{hashlib.sha256(text.encode()).hexdigest()[:12]} {text[13 - _MAX_NAME :]}"
