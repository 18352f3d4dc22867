"""Describing vLLM's groups of blocks, and a request's block tables, to akv.

`caches` is always vLLM's `KVCacheConfig`. Each of its groups is an akv group, named by its number.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from vllm.v1.core import single_type_kv_cache_manager as managers

import akv
from akv.integrations.vllm import layers

Tables = dict[str, list[int]]

_NULL_BLOCK = 0
# These are compared by identity, because a subclass may keep other tokens than its base does.
_FULL = managers.FullAttentionManager, managers.SinkFullAttentionManager
_WINDOWS = managers.SlidingWindowManager, managers.DFlashSlidingWindowManager
_STATE = managers.MambaManager, managers.CircularBufferManager
_CHUNKED = managers.ChunkedLocalAttentionManager
_KNOWN = *_FULL, *_WINDOWS, *_STATE, _CHUNKED, managers.RSWAManager


def check(config: Any, caches: Any, *, stores: bool) -> None:
    """Refuse at start-up what could not be moved correctly."""
    kinds = {group.manager_cls for group in caches.transfer_groups}
    if unknown := sorted(kind.__name__ for kind in kinds - set(_KNOWN)):
        raise akv.ConfigError(f"akv cannot move the caches of vLLM's {', '.join(unknown)}")
    if config.parallel_config.decode_context_parallel_size > 1:
        raise akv.ConfigError("akv's connector does not support context parallelism")
    if not stores:
        return
    if unstored := sorted(kind.__name__ for kind in kinds & {*_STATE, _CHUNKED}):
        raise akv.ConfigError(
            f"akv's stores cannot hold the caches of vLLM's {', '.join(unstored)}: remove `stores`"
        )
    if not config.model_config.disable_cascade_attn:
        # It takes a block's reference count for the number of requests that share it.
        raise akv.ConfigError("akv's stores do not work with cascade attention: turn either off")


def required_layout(config: Any) -> str | None:
    """The order of bytes to ask vLLM for. Any would do, but this keeps a head's block in one run."""
    return None if config.model_config is None or config.model_config.use_mla else "LBHNC"


def keeps_every_token(caches: Any) -> bool:
    """Whether a request's blocks also serve every shorter prefix of its tokens."""
    return all(group.manager_cls in _FULL for group in caches.transfer_groups)


def page_tokens(config: Any, caches: Any) -> list[int]:
    """The tokens that one block covers on all ranks together, for each of vLLM's groups."""
    ranks = config.parallel_config.decode_context_parallel_size
    return [each.block_size * (ranks if each.dcp_sharded else 1) for each in caches.kv_cache_groups]


def tables_of(caches: Any, blocks: Sequence[Sequence[int]]) -> Tables:
    """Turn a request's block ids, which has a list for each of vLLM's groups, into page tables."""
    tables = {}
    for number, group in _groups(caches):
        table = blocks[number]
        if group.manager_cls in _STATE:
            table = _running_state(group, table)
        # To akv a chunk is a window, which may reach into the chunk before. vLLM has freed that
        # one, and `have_of` asks for none of it, so the null block can stand in for it.
        null = _NULL_BLOCK if group.manager_cls is _CHUNKED else akv.NO_PAGE
        tables[str(number)] = [null if block == _NULL_BLOCK else block for block in table]
    return tables


def have_of(
    config: Any, caches: Any, blocks: Any, local_tokens: int, tokens: int
) -> dict[str, int]:
    """How many leading tokens a load of `tokens` must leave alone, in each group.

    vLLM's `local_tokens` is the hit of full attention. Other groups may have less than that, so
    this asks the request's `KVCacheBlocks` which of them came from the prefix cache.

    Raises:
        PageError: Tokens have to be loaded into a block that other requests may be reading.
    """
    sizes, have = page_tokens(config, caches), {}
    for number, group in _groups(caches):
        table, size = blocks.blocks[number], sizes[number]
        if group.manager_cls in _STATE:
            had, fits = 0, not any(map(_is_shared, _running_state(group, table)))
        else:
            shared = [at for at, block in enumerate(table) if _is_shared(block)]
            had = (shared[-1] + 1) * size if shared else 0
            last = table[shared[-1]] if shared else None
            fits = last is None or last.is_null or had <= local_tokens
            fits = fits and (last is None or last.block_hash_num_tokens in (None, had))
        if not fits:
            raise akv.PageError(
                f"a load would write to a block of vLLM's group {number} that is in its prefix cache"
            )
        have[str(number)] = min(had, tokens)
    return have


def cache_of(config: Any, caches: Any, tensors: Mapping[str, torch.Tensor]) -> akv.Cache:
    """Describe a worker's tensors. All groups draw on one pool of blocks."""
    owners = {name for tensor in caches.kv_cache_tensors for name in tensor.layers}
    sizes, groups = page_tokens(config, caches), dict[str, akv.Group]()
    for number, group in _groups(caches):
        state = group.manager_cls in _STATE
        buffers = [
            each
            for name, spec in group.kv_cache_specs.items()
            if name in owners  # the others read an owner's cache
            for each in layers.buffers_of(config, name, spec, tensors[name], caches.num_blocks)
        ]
        if buffers:  # or else its layers are on other pipeline stages
            groups[str(number)] = akv.Group(
                *buffers,
                window=_window(group),
                state=state,
                page_tokens=None if state else sizes[number],
                shares=next(iter(groups), None),
            )
    return akv.Cache(groups)


def _groups(caches: Any) -> Iterator[tuple[int, Any]]:
    return zip(caches.transfer_group_ids, caches.transfer_groups, strict=True)


def _window(group: Any) -> int | None:
    if group.manager_cls is _CHUNKED:
        return int(group.manager_config.params.attention_chunk_size)
    return group.sliding_window_reach + 1 if group.manager_cls in _WINDOWS else None


def _running_state(group: Any, table: Sequence[Any]) -> Sequence[Any]:
    """Before it are earlier states, and after it is scratch for speculation."""
    scratch = getattr(group.manager_config.params, "num_speculative_blocks", 0)
    return table[: max(1, len(table) - scratch)][-1:]


def _is_shared(block: Any) -> bool:
    return bool(block.is_null or block.block_hash is not None or block.ref_cnt > 1)
