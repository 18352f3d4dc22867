"""Describing the cache of one of vLLM's layers to akv."""

import re
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1 import kv_cache_interface as specs

import akv


def buffers_of(
    config: Any, name: str, spec: Any, tensor: torch.Tensor, blocks: int
) -> list[akv.Buffers]:
    if (parts := re.fullmatch(r"(\D*)(\d+)(.*)", name)) is None:
        raise akv.LayoutError(f"the layer {name!r} has no number in its name")
    layer = config.compilation_config.static_forward_context[name]
    rank, size = get_tensor_model_parallel_rank(), config.parallel_config.tensor_parallel_size
    heads, whole = tensor.shape[1], isinstance(spec, specs.MLAAttentionSpec)
    return [
        akv.Buffers(
            {int(parts[2]): tensor.unflatten(0, (blocks, -1))},
            "page part head row cell",
            role=f"{parts[1]}*{parts[3]}"[-64:],
            shards={} if whole else {"head": (rank * heads, size * heads)},
            format=layer.get_attn_backend().get_name(),
        )
    ]
