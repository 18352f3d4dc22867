"""Paged attention in plain torch, on a cache with the shape that FlashAttention uses.

Each layer has `[block, head, token, 2 * head size]`, with keys before values on the last axis.
vLLM chooses the strides, so every cache layout works.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


@dataclass
class Sequence:
    """One request's part of a step."""

    rows: slice  # of the step's queries
    positions: range  # of those queries in the request
    blocks: torch.Tensor


@dataclass
class Step:
    sequences: list[Sequence]
    slot_mapping: torch.Tensor


class TorchBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec, layer_names, vllm_config, device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        batch = common_attn_metadata
        assert batch.causal is True, "the test platform has only causal attention"
        bounds = pairwise(batch.query_start_loc[: batch.num_reqs + 1].tolist())
        requests = zip(bounds, batch.seq_lens.tolist(), batch.block_table_tensor, strict=False)
        sequences = [
            Sequence(slice(first, last), range(length - (last - first), length), blocks)
            for (first, last), length, blocks in requests
            if last > first
        ]
        return Step(sequences, batch.slot_mapping)


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads=None,
        alibi_slopes=None,
        sliding_window=None,
        kv_cache_dtype="auto",
        logits_soft_cap=None,
        *_,
        **__,
    ):
        assert (alibi_slopes, logits_soft_cap or None, kv_cache_dtype) == (None, None, "auto")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale = head_size, scale
        self.window, self.kv_cache_dtype = sliding_window, kv_cache_dtype

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        real = slot_mapping >= 0
        entries = torch.cat([key, value], -1)[: len(real)][real]
        slots, by_token = slot_mapping[real], kv_cache.transpose(1, 2)
        by_token[slots // by_token.size(1), slots % by_token.size(1)] = entries

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        output.zero_()
        for sequence in attn_metadata.sequences if attn_metadata else ():
            output[sequence.rows] = self.attend(query[sequence.rows], kv_cache, sequence)
        return output

    def attend(self, query, kv_cache, sequence):
        positions, size = sequence.positions, kv_cache.size(2)
        window = self.window or positions.stop
        # Tokens that no query sees are cut off and not masked, since their blocks may hold NaNs.
        first, stop = max(positions.start + 1 - window, 0), positions.stop
        # This is one copy in any layout, so that no connector's choice of layout makes it faster.
        blocks = sequence.blocks[first // size : -(-stop // size)]
        history = kv_cache.transpose(0, 1).index_select(1, blocks).flatten(1, 2)
        history = history.narrow(1, first % size, stop - first)
        keys, values = history[None].tensor_split([self.head_size], -1)
        age = torch.arange(positions.start, stop)[:, None] - torch.arange(first, stop)
        return torch.nn.functional.scaled_dot_product_attention(
            query.transpose(0, 1)[None],
            keys,
            values,
            (age >= 0) & (age < window),
            scale=self.scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


class TorchBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name():
        return "CUSTOM"  # the one name that vLLM allows a plug-in

    @staticmethod
    def get_builder_cls():
        return TorchBuilder

    @staticmethod
    def get_impl_cls():
        return TorchAttention

    @classmethod
    def supports_sliding_window(cls):
        return True
