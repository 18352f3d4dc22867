"""Which of a layer's KV heads a rank has."""

from vllm.v1.kv_cache_interface import MLAAttentionSpec

from akv.integrations.vllm.layout.layer import Layer

# These keep the latest keys of a sparse indexer, which every rank runs whole.
_INDEXER_RINGS = "KPOOL_TAIL", "HYV4_FLASH_INDEXPOOL_TAIL", "QWEN4_EXP_QSA_INDEXER"
# With any of these in its configuration, a model has layers that its own count does not describe.
_UNEVEN = (
    "attention_other_setting",
    "block_configs",
    "num_global_key_value_heads",
    "swa_num_key_value_heads",
)


def is_whole(layer: Layer) -> bool:
    """Whether tensor parallelism leaves a copy of the whole cache on each rank."""
    return (
        layer.spec.max_tp_shards == 1
        or isinstance(layer.spec, MLAAttentionSpec)
        or layer.module.get_attn_backend().get_name() in _INDEXER_RINGS
    )


def ranks_of(layer: Layer) -> tuple[int, int]:
    """This rank's place among those that can have different heads, and their number."""
    (rank, size), parallel = layer.tensor_parallel, layer.config.parallel_config
    # Neighbours that divide the tokens between them have the same heads.
    alike = parallel.decode_context_parallel_size // parallel.prefill_context_parallel_size
    alike = max(1, alike) if layer.spec.dcp_sharded else 1
    return rank // alike, size // alike


def shard_of(layer: Layer, heads: int) -> tuple[int, int]:
    """The first of this rank's `heads`, and how many the layer has on all ranks.

    A rank with one head may have a replica of it, which only the model's configuration shows. If
    that is in doubt, the heads count as distinct. At worst that refuses a peer with another
    tensor-parallel size, whereas the opposite mistake would move the wrong head.
    """
    if is_whole(layer):
        return 0, heads
    rank, size = ranks_of(layer)
    total = _configured(layer) if heads == 1 else None
    if total and size % total == 0:
        return rank * total // size, total
    return rank * heads, size * heads


def _configured(layer: Layer) -> int | None:
    module, config = layer.module, layer.config
    if not hasattr(module, "num_heads") or getattr(module, "num_kv_heads", None) != 1:
        return None  # it is no attention layer, so the model's heads say nothing about it
    draft = module.is_draft_layer
    model = config.speculative_config.draft_model_config if draft else config.model_config
    sizes, text = model.model_arch_config, model.hf_text_config
    if sizes.per_layer_overrides is not None:
        # A drafter's numbers continue its target's, so it gets the count of its largest layer.
        return int((sizes if draft else sizes[layer.number]).total_num_kv_heads)
    if hasattr(module, "sliding_window") and getattr(text, "swa_num_key_value_heads", None):
        local = module.sliding_window and getattr(module, "is_local", True)
        return int(text.swa_num_key_value_heads if local else sizes.total_num_kv_heads)
    uneven = any(getattr(text, name, None) for name in _UNEVEN)
    return None if uneven else int(sizes.total_num_kv_heads)
