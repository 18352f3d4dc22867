"""The cache of an attention layer or a sparse indexer.

vLLM gives every backend a tensor of (block, head, row, content), and the backend may order the
bytes as it likes. Where a row is known to be one token, akv moves single tokens, between any block
sizes and layouts. Otherwise it moves whole kernel blocks, and only between equal backends.
"""

from typing import Any

import torch
from vllm import distributed, envs
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.kv_cache_layout import KVCacheLayout

import akv
from akv.integrations.vllm.layout import heads
from akv.integrations.vllm.layout.layer import Layer

# These backends keep each token in one row: its key and then its value, or MLA's latent. They are
# listed by their implementation's class, since backends that shuffle a block inherit the names of
# those that do not. The classes are strings, since most cannot be imported without their kernels.
_TOKEN_ROWS = {
    *("FlashAttentionImpl", "FlashAttentionDiffKVImpl", "FlashInferImpl", "FlashInferTSImpl"),
    *("TritonAttentionImpl", "TritonAttentionDiffKVImpl", "FlexAttentionImpl"),
    "AiterFlashAttentionImpl",  # whose shuffle shows in its specification
    *("FlashMLAImpl", "FlashAttnMLAImpl", "FlashInferMLAImpl", "CutlassMLAImpl", "TritonMLAImpl"),
    *("TokenspeedMLAImpl", "AiterMLAImpl", "AiterTritonMLAImpl", "CPUMLAImpl"),
    *("FlashMLASparseImpl", "FlashAttnMLASparseImpl", "FlashAttnMLASparseFA4Impl"),
    *("FlashInferMLASparseImpl", "FlashInferMLASparseSM90Impl"),
}


def buffers_of(layer: Layer) -> list[akv.Buffers]:
    return [_by_token(layer)] if _has_token_rows(layer) else _by_kernel_block(layer)


def ring_of(layer: Layer) -> akv.Buffers:
    """Describe a circular buffer, in which one block has a request's latest rows."""
    shards = {} if heads.is_whole(layer) else {"rank": layer.tensor_parallel}
    axes = "page rank part slot row content"
    return layer.describe(layer.pages[:, None], axes, shards=shards, tag=_packing(layer))


def _by_token(layer: Layer) -> akv.Buffers:
    spec, shards = layer.spec, {"head": heads.shard_of(layer, layer.spec.num_kv_heads)}
    # A row of another size than usual has scales or packed numbers, in the backend's own order.
    tag = _quantization(layer) if spec.state_content_bytes is None else _packing(layer)
    axes = "page subpage head token content"
    return layer.describe(layer.pages, axes, tag=tag, **_with_token_shard(layer, shards))


def _by_kernel_block(layer: Layer) -> list[akv.Buffers]:
    spec, pages = layer.spec, layer.pages
    if hasattr(spec, "components"):  # such as NVFP4's numbers and scales, each of which is by head
        views = spec.split(layer.tensor.view(torch.uint8)).items()
        parts = {name: view.unflatten(0, (layer.blocks, -1))[:, :, :, None] for name, view in views}
    elif spec.num_head_slots is None or spec.kv_head_major_slots:
        parts = {"": torch.unflatten(pages, 2, (spec.num_kv_heads, -1))}
    else:  # the heads are mixed, so they count as one
        parts = {"": pages[:, :, None]}
    return [_opaque(layer, name, part) for name, part in parts.items()]


def _opaque(layer: Layer, part: str, tensor: torch.Tensor) -> akv.Buffers:
    """Describe kernel blocks that move whole, since only the backend knows their order.

    `tensor` is (block, kernel block, head, slot of that head, row, content).
    """
    spec, tag, parallel = layer.spec, _packing(layer), layer.config.parallel_config
    if tensor.size(2) == spec.num_kv_heads:
        shards = {"head": heads.shard_of(layer, spec.num_kv_heads)}
    else:
        shards = {"head": heads.ranks_of(layer)}
    run, tokens = parallel.cp_kv_cache_interleave_size, spec.block_size // tensor.size(1)
    if _is_context_parallel(layer) and run % tokens:
        # Each rank has some tokens of every kernel block, so only its own counterpart can use them.
        shards["context"] = _context_parallel(layer)
        axes, tag = "page context part head slot row content", f"{tag} by {run}"
        return layer.describe(tensor[:, None], axes, part=part, tag=tag, shards=shards)
    axes, options = "page token head slot row content", _with_token_shard(layer, shards)
    return layer.describe(tensor, axes, part=part, tag=tag, tokens_per_row=tokens, **options)


def _is_context_parallel(layer: Layer) -> bool:
    size = layer.config.parallel_config.decode_context_parallel_size
    return bool(layer.spec.dcp_sharded and size > 1)


def _context_parallel(layer: Layer) -> tuple[int, int]:
    size = layer.config.parallel_config.decode_context_parallel_size
    return distributed.get_dcp_group().rank_in_group, size


def _with_token_shard(layer: Layer, shards: dict[str, tuple[int, int]]) -> dict[str, Any]:
    if not _is_context_parallel(layer):
        return {"shards": shards}
    rank, size = _context_parallel(layer)
    run = layer.config.parallel_config.cp_kv_cache_interleave_size
    return {"shards": shards | {"token": (rank * run, size * run)}, "interleave": run}


def _packing(layer: Layer) -> str:
    """Name all that is known to change the order of the bytes in a block."""
    module = layer.module
    backend = type(module.impl) if hasattr(module, "impl") else module.get_attn_backend()
    words = [current_platform.device_name, backend.__name__, getattr(module, "isa", "")]
    shuffles = envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT and current_platform.is_rocm()
    if shuffles or getattr(module, "uses_shuffled_layout", False):
        words.append("shuffled")
    if not (heads.is_whole(layer) or _has_token_rows(layer)):
        # Such a backend may take a block as flat memory, whatever its strides say.
        order = KVCacheLayout[layer.config.cache_config.kv_cache_layout].layer_view_order
        words.append("HND" if order.index(1) < order.index(2) else "NHD")
    return " ".join([*words, _quantization(layer)])


def _quantization(layer: Layer) -> str:
    """Name the quantisation. The dtype shows only bytes, and FP8 differs between platforms."""
    if (mode := layer.spec.kv_quant_mode) == KVQuantMode.NONE:
        return ""
    name = getattr(layer.module, "kv_cache_dtype", mode.name)
    return f"{'fp8_e4m3' if name == 'fp8' else name} {current_platform.fp8_dtype()}"


def _has_token_rows(layer: Layer) -> bool:
    spec, impl = layer.spec, getattr(layer.module, "impl", None)
    if impl is None or spec.num_head_slots is not None or spec.tokens_per_state != 1:
        return False
    impl = getattr(impl, "general_impl", impl)  # of two backends that share a cache
    if type(impl).__module__.startswith("vllm."):
        return type(impl).__name__ in _TOKEN_ROWS
    return _writes_token_rows(layer, impl)


@torch.inference_mode()
def _writes_token_rows(layer: Layer, impl: Any) -> bool:
    """Have a plug-in's backend write to the null block, and see where it puts each number."""
    spec, module, block = layer.spec, layer.module, layer.tensor[0]
    packed = spec.kv_quant_mode != KVQuantMode.NONE or spec.state_content_bytes is not None
    if packed or not spec.head_size_v or module.get_attn_backend().forward_includes_kv_cache_update:
        return False
    rows = torch.rand(block.transpose(0, 1).shape, generator=torch.Generator()).to(block)
    key, value = (half.contiguous() for half in rows.tensor_split([spec.head_size], -1))
    slots, before = torch.arange(len(rows), device=block.device), block.clone()
    impl.do_kv_cache_update(module, key, value, module.kv_cache, slots)
    plain = torch.equal(block.transpose(0, 1), rows)
    block.copy_(before)
    return plain
