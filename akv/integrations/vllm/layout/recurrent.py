"""The state of a recurrent layer: Mamba 2, gated delta nets, linear attention, short convolutions.

Tensor parallelism divides such a state by head. A convolution's channels are those of several
projections side by side, and each projection is divided by itself, so each is a buffer of its own.
"""

from collections.abc import Iterator

import torch
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

import akv
from akv.integrations.vllm.layout.layer import Layer

_DELTA_NETS = {"GatedDeltaNetAttention", "BailingMoeV3KimiDeltaAttention"}
_CONVOLUTIONS = {"MambaMixer2", "ShortConv", *_DELTA_NETS}
_WIDTHS = "conv_kernel_size", "conv_size", "L_cache"  # what those call their kernel's width


def buffers_of(layer: Layer) -> Iterator[akv.Buffers]:
    kinds = {kind.__name__ for kind in type(layer.module).__mro__}
    rank, size = (0, 1) if layer.spec.tp_replicated else layer.tensor_parallel
    for index, state in enumerate(layer.module.kv_cache):  # the views that its kernels use
        part, rest = f"state {index}", " ".join(f"axis{n}" for n in range(2, state.ndim))
        if index == 0 and kinds & _CONVOLUTIONS:
            yield from _convolution(layer, kinds, state, rank, size)
        elif kinds & {*_CONVOLUTIONS, "LinearAttention"}:
            shards = {"head": (rank * state.size(1), size * state.size(1))}
            yield layer.describe(state, f"page head {rest}", part=part, shards=shards)
        else:  # nothing says how it is divided, so only a rank's own counterpart can use it
            axes, shards = f"page rank axis1 {rest}", {"rank": (rank, size)}
            tag = get_conv_state_layout()
            yield layer.describe(state[:, None], axes, part=part, shards=shards, tag=tag)


def _convolution(
    layer: Layer, kinds: set[str], state: torch.Tensor, rank: int, size: int
) -> Iterator[akv.Buffers]:
    module = layer.module
    if get_conv_state_layout() == "SD":
        state = state.transpose(1, 2)
    # Speculation adds columns, which hold nothing until it has run. A peer need not have them.
    if width := next((getattr(module, name) for name in _WIDTHS if hasattr(module, name)), None):
        state = state[:, :, : width - 1]
    if "ShortConv" in kinds:
        parts = {"x": state.size(1)}
    else:
        values = module.kv_cache[1].size(1) * module.kv_cache[1].size(2)
        keys = (state.size(1) - values) // 2
        mamba = "MambaMixer2" in kinds
        parts = (
            {"x": values, "B": keys, "C": keys} if mamba else {"q": keys, "k": keys, "v": values}
        )
    for name, part in zip(parts, torch.split(state, list(parts.values()), 1), strict=True):
        # If Mamba 2 has one group, every rank has a copy. Only its norm keeps the true count.
        whole = name in ("B", "C") and module.norm.n_groups == 1
        shards = {} if whole else {"channel": (rank * part.size(1), size * part.size(1))}
        yield layer.describe(part, "page channel column", part=f"conv {name}", shards=shards)
