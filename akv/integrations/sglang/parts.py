"""Describing all that SGLang would move on one rank, or refusing it by name."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.disaggregation.utils import is_mla_backend
from sglang.srt.layers.cp.base import is_cp_sharded_padded
from sglang.srt.layers.dcp.layout import dsa_shards_index_k

import akv
from akv.integrations.sglang import pools
from akv.integrations.sglang.pools import PoolPart, Split
from akv.integrations.sglang.regions import PoolRegion, Tensors, regions_of
from akv.integrations.sglang.scope import drafter_name

_EVERY_LAYER = 2**31  # SGLang gives a number above this to a buffer that serves all layers


def parts_of(scheduler: Any, args: Any) -> list[PoolPart]:
    """Describe a scheduler's pools, and check the description against its `KVArgs`.

    Raises:
        ConfigError: SGLang would move a buffer that is not described, or not in that way.
    """
    _check_modes(scheduler, args)
    allocator, model = scheduler.token_to_kv_pool_allocator, scheduler.model_config
    pool, state = allocator.get_kvcache(), allocator.state and allocator.state.pool
    regions = regions_of(args)
    parts = list(pools.attention_parts(pool, model, Split.in_group("attn_tp")))
    if state is not None:
        parts += pools.recurrent_parts(
            state, model, Split.in_group(context.linear_attn_parallel_group())
        )
    parts += _whole_items(_undescribed(regions, parts), pool, Tensors(pool, state), args)
    if scheduler.draft_worker is not None:
        parts += _drafter_parts(scheduler, _undescribed(regions, parts), args)
    if left := _undescribed(regions, parts):
        raise akv.ConfigError(
            f"akv cannot move the cache of SGLang's {type(pool).__name__}: it does not know "
            f"{len(left)} of the buffers, the first of which is {left[0]}"
        )
    # A pool may reserve addresses for more pages than it has memory for.
    sizes = {region.address: region.items * region.item_bytes for region in regions}
    return [
        part._replace(tensor=part.tensor[: sizes[part.address] // part.stride])
        if part.address in sizes
        else part
        for part in parts
    ]


def _check_modes(scheduler: Any, args: Any) -> None:
    parallel, disaggregation = context.get_parallel(), context.get_disagg()
    allocator = scheduler.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    latent = args.is_hybrid_mla_backend or (is_mla_backend(pool) and type(pool) not in pools.PACKED)
    refused = {
        "--enable-unified-memory": context.get_memory().enable_unified_memory,
        "--enable-hisparse": context.get_memory().enable_hisparse,
        "--disaggregation-decode-host-receive-threshold": (
            disaggregation.disaggregation_decode_host_receive_threshold < 1
        ),
        # Decode would cache all of a prompt's rows in the window's pool, and gets only the last.
        "--disaggregation-decode-enable-radix-cache with a sliding window and --page-size 1": (
            disaggregation.disaggregation_decode_enable_radix_cache
            and disaggregation.disaggregation_mode == "decode"
            and allocator.has_window_pool
            and allocator.page_size == 1
        ),
        # Its compressor keeps state by request, which SGLang lists by pages that it never sets.
        "unified_kv attention for DeepSeek V4": "swa_ring" in args.state_types,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "prefill context parallelism with a sharded cache": is_cp_sharded_padded(),
        f"--dcp-size with a {type(pool).__name__}": parallel.attn_dcp_size > 1 and not latent,
        "--dcp-size with a sharded indexer": dsa_shards_index_k(),
    }
    if reasons := [reason for reason, applies in refused.items() if applies]:
        raise akv.ConfigError(f"akv does not support SGLang's {', nor '.join(reasons)}")


def _drafter_parts(scheduler: Any, regions: Sequence[PoolRegion], args: Any) -> Iterator[PoolPart]:
    """Describe the drafter's memory. SGLang moves only some kinds, and only from some ranks."""
    worker = scheduler.draft_worker
    if (pool := worker.primary_draft_kv_pool) is None:
        return
    (_, runner), *_ = worker.weight_update_runners()
    split = Split.in_group(context.draft_attn_parallel_group())
    parts = list(pools.attention_parts(pool, runner.model_config, split))
    addresses = {region.address for region in regions}
    kinds = {part.kind for part in parts if part.address in addresses}
    parts = [part for part in parts if part.kind in kinds]
    parts += _whole_items(_undescribed(regions, parts), pool, Tensors(pool), args)
    first, name = scheduler.model_config.num_hidden_layers, drafter_name()
    for part in parts:
        # Decode reads a request's row without having reset it, so that must arrive.
        optional = part.kind != "request_row"
        yield part._replace(layer=first + part.layer, role=f"{name} {part.role}", optional=optional)


def _whole_items(
    regions: Iterable[PoolRegion], pool: Any, tensors: Tensors, args: Any
) -> Iterator[PoolPart]:
    """Describe the regions in `tensors` whose items are known to be safe to move as they are."""
    packed, layers = type(pool) in pools.PACKED, pools.packed_layers(pool)
    seen: Counter[tuple[str, int | None]] = Counter()
    for region in regions:
        if not (packed or region.replicated) or (tensor := tensors.view(region)) is None:
            continue
        layer = layers.get(region.address, region.layer)
        role = f"{region.kind} {seen[region.kind, layer]}"
        seen[region.kind, layer] += 1
        if layer is None and packed:  # only its place in the list tells which layer's it is
            layer, role = 0, f"{role} of {pool.layer_num} layers from {pool.start_layer}"
        elif layer is None or layer > _EVERY_LAYER:
            layer, role = 0, f"{role} of all layers"
        part = PoolPart(region.follows, layer, role, tensor, "page cell", {}, args.kv_layout or "")
        yield (
            part
            if region.replicated or is_mla_backend(pool)
            else Split.in_group("attn_tp").opaque(part)
        )


def _undescribed(regions: Iterable[PoolRegion], parts: Iterable[PoolPart]) -> list[PoolRegion]:
    ordered = sorted(parts, key=lambda part: part.address)
    addresses = [part.address for part in ordered]

    def starting_in(region: PoolRegion) -> list[PoolPart]:
        first = bisect_left(addresses, region.address)
        return ordered[first : bisect_left(addresses, region.address + region.item_bytes)]

    return [region for region in regions if not _fills(starting_in(region), region)]


def _fills(parts: Sequence[PoolPart], region: PoolRegion) -> bool:
    """Whether the parts have every byte of a region, in pages that its indices address."""
    page = sum(part.tensor[0].nbytes for part in parts)
    if not parts or any(part.kind != region.follows or part.stride != page for part in parts):
        return False
    # Under decode context parallelism, SGLang counts an indexer in the kernel's smaller pages.
    return page % region.item_bytes == 0 if region.kind == "dsa" else page == region.item_bytes
