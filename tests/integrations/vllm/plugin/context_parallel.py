"""Attention with decode context parallelism, in which each rank keeps some of the tokens.

vLLM's own slot mapping decides which. A real backend merges the ranks' partial results. This one
gathers their keys and values, which is slower and gives the same numbers.
"""

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group

from tests.integrations.vllm.plugin.attention import Sequence, TorchAttention, TorchBackend


class ContextParallelAttention(TorchAttention):
    supports_dcp = can_return_lse_for_decode = True

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.parallel = get_current_vllm_config().parallel_config

    def attend(self, query, kv_cache, sequence):
        ranks, run = self.dcp_world_size, self.parallel.cp_kv_cache_interleave_size
        count = -(-sequence.positions.stop // (kv_cache.size(2) * ranks))
        own = kv_cache[sequence.blocks[:count]].unflatten(2, (-1, 1, run)).contiguous()
        whole = get_dcp_group().all_gather(own, 3).flatten(2, 4)
        return super().attend(
            query, whole, Sequence(sequence.rows, sequence.positions, torch.arange(count))
        )


class ContextParallelBackend(TorchBackend):
    @staticmethod
    def get_impl_cls():
        return ContextParallelAttention
