"""vLLM's own MLA for CPUs, with its one kernel in plain torch, which takes any block size."""

import torch
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend


class TorchMLABackend(CPUMLABackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def supports_block_size(cls, block_size):
        return block_size is None or block_size % 16 == 0


def decode(out, queries, cache, scale, tables, lengths):
    for row, length in enumerate(lengths.tolist()):
        latents = cache[tables[row, : -(-length // cache.size(1))]].flatten(0, 1)[:length]
        out[row] = (queries[row] @ latents.T * scale).softmax(-1) @ latents[:, : out.size(-1)]


torch.ops._C.mla_decode_kvcache = decode
