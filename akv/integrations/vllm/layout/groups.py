"""Which blocks hold a request's tokens. Each of vLLM's groups is an akv group, named by its number.

All of this works in the scheduler, which knows the groups and has neither layers nor tensors.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm.v1.core import single_type_kv_cache_manager as managers

import akv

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
    if not stores:
        return
    conflicts = sorted(
        f"the caches of vLLM's {group.manager_cls.__name__}"
        for group in caches.transfer_groups
        if group.manager_cls in (*_STATE, _CHUNKED) or not group.prefix_cacheable
    )
    if config.parallel_config.decode_context_parallel_size > 1:
        conflicts.append("decode context parallelism")
    if conflicts:
        raise akv.ConfigError(f"akv's stores do not work with {conflicts[0]}: remove `stores`")


def required_layout(config: Any) -> str | None:
    """The layout to ask vLLM for. Any would work, but this one keeps a head's block together."""
    return None if config.model_config is None or config.model_config.use_mla else "LBHNC"


def keeps_every_token(caches: Any) -> bool:
    """Whether a request's blocks also serve every shorter prefix of its tokens."""
    return all(group.manager_cls in _FULL for group in caches.transfer_groups)


def replies_match_prompts(config: Any, caches: Any) -> bool:
    """Whether generated tokens get the KV that they would get as part of a later prompt."""
    causal = all(group.manager_cls in _FULL + _WINDOWS for group in caches.transfer_groups)
    return causal and not config.model_config.is_diffusion


def lookahead_of(config: Any) -> int:
    """How many later tokens a drafter reads to compute its KV for a position.

    Each of vLLM's speculators states this for vLLM's own block hashes: 1 for EAGLE and MTP, one for
    each module of a multi-module MTP, and 0 for the rest.
    """
    speculation = config.speculative_config
    return (
        0 if speculation is None else int(speculation.speculator_config.num_hash_lookahead_tokens)
    )


def page_tokens(config: Any, caches: Any) -> list[int]:
    """The tokens that one block covers on all ranks together, for each of vLLM's groups."""
    ranks = config.parallel_config.decode_context_parallel_size
    return [each.block_size * (ranks if each.dcp_sharded else 1) for each in caches.kv_cache_groups]


def tables_of(caches: Any, blocks: Sequence[Sequence[int]]) -> Tables:
    """Turn a request's block ids, a list for each of vLLM's groups, into page tables.

    Unless the cache `keeps_every_token`, they serve all the computed tokens and no shorter prefix.
    """
    tables = {}
    for number, group in numbered(caches):
        table = _running_state(group, blocks[number]) if is_state(group) else blocks[number]
        # akv treats chunked attention as a window, which may reach into the previous chunk. vLLM
        # has freed that chunk, and `have_of` asks for none of it, so the null block can stand in.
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
        PageError: Tokens would have to be loaded into a block that other requests may read.
    """
    sizes, have = page_tokens(config, caches), {}
    for number, group in numbered(caches):
        table, had = blocks.blocks[number], 0
        if is_state(group):
            private = not any(map(_is_shared, _running_state(group, table)))
        elif shared := [at for at, block in enumerate(table) if _is_shared(block)]:
            last, had = table[shared[-1]], (shared[-1] + 1) * sizes[number]
            full = had <= local_tokens and last.block_hash_num_tokens in (None, had)
            private = last.is_null or full
        else:
            private = True
        if not private:
            raise akv.PageError(f"a load would write to a shared block of vLLM's group {number}")
        have[str(number)] = min(had, tokens)
    return have


def numbered(caches: Any) -> Iterator[tuple[int, Any]]:
    """The groups that are moved, with their numbers among all groups."""
    return zip(caches.transfer_group_ids, caches.transfer_groups, strict=True)


def is_state(group: Any) -> bool:
    """Whether one block holds all that a request has here, as a recurrent state or a ring does."""
    return group.manager_cls in _STATE


def window_of(group: Any) -> int | None:
    if group.manager_cls is _CHUNKED:
        return int(group.manager_config.params.attention_chunk_size)
    return group.sliding_window_reach + 1 if group.manager_cls in _WINDOWS else None


def _running_state(group: Any, table: Sequence[Any]) -> Sequence[Any]:
    """Pick the current state's block, which follows earlier states and precedes scratch blocks."""
    scratch = getattr(group.manager_config.params, "num_speculative_blocks", 0)
    return table[: max(1, len(table) - scratch)][-1:]


def _is_shared(block: Any) -> bool:
    return bool(block.is_null or block.block_hash is not None or block.ref_cnt > 1)
