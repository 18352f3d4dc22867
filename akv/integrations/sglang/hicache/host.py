"""Describing HiCache's pools in host memory to akv as a cache, or refusing them by name."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

import akv
from akv.integrations.sglang.hicache.names import tokens_per_row
from akv.integrations.sglang.pools import (
    PoolPart,
    Split,
    buffers_of,
    encoding_of,
    index_encoding_of,
)
from akv.integrations.sglang.regions import KV

# These match exactly, since a subclass may keep more state, or keep it elsewhere.
_MHA = MHATokenToKVPoolHost, AsymmetricMHATokenToKVPoolHost
_HOST_POOLS = *_MHA, MLATokenToKVPoolHost, DSAIndexerPoolHost
_DEVICE_POOLS = MHATokenToKVPool, MLATokenToKVPool, DSATokenToKVPool
# A request has the same host indices in all of these, so their pages are stored together.
_TARGET, _DRAFT = (PoolName.KV, PoolName.INDEXER), (PoolName.DRAFT, PoolName.DRAFT_INDEXER)

# The axes of the keys, the values or the latents in each `--hicache-mem-layout`.
_AXES = {
    "layer_first": ("layer", "row", "head", "dim"),
    "page_first": ("row", "layer", "head", "dim"),
    "page_first_direct": ("page", "layer", "token", "head", "dim"),
    "page_head": ("page", "head", "token", "layer", "dim"),
}


def cache_of(scheduler: Any) -> akv.Cache:
    """Describe a scheduler's host pools, so that entries are the same in every layout.

    Raises:
        ConfigError: akv cannot store these pools, or SGLang's hashes do not decide their contents.
    """
    pools = getattr(scheduler.tree_cache, "host_pool_group", None)
    if pools is None or not context.get_memory().enable_hierarchical_cache:
        raise akv.ConfigError(
            "akv's storage back end needs --enable-hierarchical-cache, and SGLang's own radix cache"
        )
    entries = pools.entries
    _check(scheduler, entries)
    size = entries[0].host_pool.page_size
    per_row = tokens_per_row(size)
    parts = [
        part._replace(tokens_per_row=per_row) if "token" in part.axes else part
        for entry in entries
        for part in _parts(scheduler, entry)
    ]
    # The next token that a drafter's page depends on is already in that page's hash.
    return akv.Cache(akv.Group(*buffers_of(parts), page_tokens=size * per_row), lookahead=0)


def has_drafter(scheduler: Any) -> bool:
    """Whether the host pools hold a drafter's cache beside the target's."""
    return any(
        entry.name in _DRAFT or entry.packed_draft_device_pools
        for entry in scheduler.tree_cache.host_pool_group.entries
    )


def _check(scheduler: Any, entries: list[Any]) -> None:
    parallel, speculation = context.get_parallel(), context.get_spec()
    refused = {
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "--enable-unified-memory": context.get_memory().enable_unified_memory,
    }
    for entry in entries:
        host, device = entry.host_pool, entry.device_pool
        if entry.name not in _TARGET + _DRAFT:
            refused[f"pool {entry.name!r}"] = True
        elif type(host) not in _HOST_POOLS or type(device) not in _DEVICE_POOLS:
            refused[f"{type(host).__name__} for a {type(device).__name__}"] = True
        else:
            refused[f"--hicache-mem-layout {host.layout}"] = host.layout not in _AXES
            if type(host) is MLATokenToKVPoolHost:
                refused["--enable-dsa-cache-layer-split"] = device.layer_shard_enabled
                refused["host pool that only one rank has"] = host.kv_buffer is None
    if has_drafter(scheduler):
        # A drafter's entry depends on later tokens. Only under EAGLE do SGLang's hashes cover one.
        name = f"--speculative-algorithm {speculation.speculative_algorithm}"
        refused[name] = not scheduler.spec_algorithm.is_eagle()
        refused["--enable-multi-layer-eagle"] = speculation.enable_multi_layer_eagle
        # Prefill may have no drafter, and would then leave the drafter's pages here unwritten.
        refused["drafter on a decode server"] = context.get_disagg().disaggregation_mode == "decode"
    if names := [name for name, applies in refused.items() if applies]:
        raise akv.ConfigError(
            f"akv's storage back end does not support SGLang's {', nor '.join(names)}"
        )


def _parts(scheduler: Any, entry: Any) -> Iterator[PoolPart]:
    """Describe each layer of one pool. A drafter's layers may follow the target's in it."""
    host, separate = entry.host_pool, entry.name in _DRAFT
    for role, layers in _layers(host):
        for number, pages in enumerate(layers):
            packed = number >= host.target_layer_num
            device = entry.packed_draft_device_pools[0] if packed else entry.device_pool
            name = f"draft {role}" if packed or separate else role
            part = PoolPart(KV, host.start_layer + number, name, pages, "page token dim", {})
            if type(host) is DSAIndexerPoolHost:
                yield part._replace(axes="page cell", format=index_encoding_of(device))
            elif type(host) is MLATokenToKVPoolHost:
                yield part._replace(tensor=pages.squeeze(2), format=encoding_of(device))
            else:
                part = part._replace(format=encoding_of(device))
                yield _with_heads(part, scheduler, host, draft=packed or separate)


def _with_heads(part: PoolPart, scheduler: Any, host: Any, *, draft: bool) -> PoolPart:
    model, split = scheduler.model_config, Split.in_group("attn_tp")
    if draft:
        (_, runner), *_ = scheduler.draft_worker.weight_update_runners()
        model, split = runner.model_config, Split.in_group(context.draft_attn_parallel_group())
    shard = split.of(host.head_num, model.get_num_kv_heads(1))
    if shard is None or host.storage_format_tag:  # a tagged page is in a kernel's own order
        tag = f"{part.format} {host.storage_format_tag or ''}"
        return split.opaque(part._replace(axes="page token part dim", format=tag))
    return part._replace(axes="page token head dim", shards={"head": shard})


def _layers(host: Any) -> list[tuple[str, torch.Tensor]]:
    """Return each role of a pool, with a view whose first axes are the layer and the page."""
    if type(host) is DSAIndexerPoolHost:
        keys = host.index_k_with_scale_buffer
        return [("index key", keys if keys.dim() == 3 else keys.squeeze(2).transpose(0, 1))]
    if type(host) is MLATokenToKVPoolHost:
        return [("latent", _by_layer(host, host.kv_buffer))]
    return [("key", _by_layer(host, host.k_buffer)), ("value", _by_layer(host, host.v_buffer))]


def _by_layer(host: Any, tensor: torch.Tensor) -> torch.Tensor:
    axes = list(_AXES[host.layout])
    if "row" in axes:
        at = axes.index("row")
        tensor = torch.unflatten(tensor, at, (-1, host.page_size))
        axes[at : at + 1] = "page", "token"
    return tensor.permute([axes.index(name) for name in ("layer", "page", "token", "head", "dim")])
