"""Describing vLLM's cache and block tables to akv."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.v1 import kv_cache_interface as specs

import akv

Tables = dict[str, list[int]]

_NULL_BLOCK = 0
# Not their subclasses, which keep other tokens.
_FULL = specs.FullAttentionSpec, specs.MLAAttentionSpec
_KNOWN = *_FULL, specs.SlidingWindowSpec, specs.MambaSpec
_UNEVEN_LAYERS = (
    "is_heterogeneous",
    "block_configs",
    "num_global_key_value_heads",
    "swa_num_key_value_heads",
)


def check(config: Any, caches: Any, *, stores: bool) -> None:
    """Refuse at start-up what could not be moved correctly."""
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise akv.ConfigError("akv's connector does not support context parallelism")
    if unknown := sorted({kind.__name__ for kind in _kinds(caches) if kind not in _KNOWN}):
        raise akv.ConfigError(f"akv's connector does not support caches of the kinds {unknown}")
    if any(getattr(group.kv_cache_spec, "non_causal", False) for group in caches.transfer_groups):
        raise akv.ConfigError("akv's connector does not support non-causal attention")
    if stores and caches.has_mamba_layers:
        raise akv.ConfigError("akv's connector does not support stores for recurrent state")
    if stores and not config.model_config.disable_cascade_attn:
        # It takes a block's reference count for the number of requests that share it.
        raise akv.ConfigError("akv's connector does not support stores with cascade attention")


def keeps_every_token(caches: Any) -> bool:
    return _kinds(caches) <= set(_FULL)


def tables_of(caches: Any, blocks: Sequence[Sequence[int]]) -> Tables:
    tables = {}
    for number in caches.transfer_group_ids:
        spec, table = caches.kv_cache_groups[number].kv_cache_spec, blocks[number]
        if isinstance(spec, specs.MambaSpec):  # the running state, then scratch for speculation
            table = [table[max(0, len(table) - 1 - spec.num_speculative_blocks)]]
        tables[str(number)] = [akv.NO_PAGE if block == _NULL_BLOCK else block for block in table]
    return tables


def cache_of(config: Any, caches: Any, tensors: Mapping[str, torch.Tensor], rank: int) -> akv.Cache:
    """`rank` is the tensor-parallel one. All groups draw on one pool of blocks."""
    owners = {name for tensor in caches.kv_cache_tensors for name in tensor.layers}
    groups: dict[str, akv.Group] = {}
    pages = caches.num_blocks, -1  # a kernel may split each block into parts
    for number in caches.transfer_group_ids:
        group = caches.kv_cache_groups[number]
        by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        layers = {n: by_layer.get(n, group.kv_cache_spec) for n in group.layer_names if n in owners}
        if not layers:  # they are on other pipeline stages
            continue
        buffers = [
            _buffers(config, name, torch.unflatten(tensors[name], 0, pages), spec, rank)
            for name, spec in layers.items()
        ]
        spec = next(iter(layers.values()))
        state, sliding = (isinstance(spec, k) for k in (specs.MambaSpec, specs.SlidingWindowSpec))
        groups[str(number)] = akv.Group(
            *buffers,
            window=spec.sliding_window + spec.extra_retained_tokens if sliding else None,
            state=state,
            page_tokens=None if state else spec.block_size,
            shares=next(iter(groups), None),
        )
    return akv.Cache(groups)


def _kinds(caches: Any) -> set[type]:
    groups = caches.transfer_groups
    return {type(spec) for group in groups for spec in specs.iter_layer_specs(group.kv_cache_spec)}


def _buffers(config: Any, name: str, tensor: torch.Tensor, spec: Any, rank: int) -> akv.Buffers:
    """A backend orders the bytes of a head's block as it likes, so no axis is called `token`."""
    if (parts := re.fullmatch(r"(\D*)(\d+)(.*)", name)) is None:
        raise akv.LayoutError(f"the layer {name!r} has no number in its name")
    layer = config.compilation_config.static_forward_context[name]
    return akv.Buffers(
        {int(parts[2]): tensor},
        "page part head row cell",
        role=f"{parts[1]}*{parts[3]}"[-64:],
        shards=_shards(config, spec, tensor.shape[2], rank),
        format=f"{layer.get_attn_backend().get_name()} {getattr(layer, 'isa', '')}".strip(),
    )


def _shards(config: Any, spec: Any, heads: int, rank: int) -> dict[str, tuple[int, int]]:
    size, model = config.parallel_config.tensor_parallel_size, config.model_config
    if isinstance(spec, specs.MLAAttentionSpec):
        return {}
    if isinstance(spec, specs.MambaSpec) or spec.num_head_slots is not None:
        return {"head": (rank * heads, size * heads)}  # opaque, so only an equal size matches
    # A rank with one head may have a replica. Only the model's count shows that, and it does not
    # hold for a drafter or for layers that differ. Replicas that are taken for distinct heads are
    # refused by another size, whereas the opposite mistake would move the wrong ones.
    uneven = any(getattr(model.hf_text_config, name, None) for name in _UNEVEN_LAYERS)
    alike = config.speculative_config is None and not uneven
    total = min(size, model.get_total_num_kv_heads()) if heads == 1 and alike else size * heads
    return {"head": (rank * total // size, total)}
