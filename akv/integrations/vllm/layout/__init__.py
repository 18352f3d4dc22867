"""Describing vLLM's cache and block tables to akv.

`config` is always vLLM's `VllmConfig`, and `caches` its `KVCacheConfig`.
"""

from akv.integrations.vllm.layout.cache import BlockZeroer, cache_of
from akv.integrations.vllm.layout.groups import (
    Tables,
    check,
    have_of,
    keeps_every_token,
    lookahead_of,
    numbered,
    page_tokens,
    replies_match_prompts,
    required_layout,
    tables_of,
    window_of,
)

__all__ = [
    "BlockZeroer",
    "Tables",
    "cache_of",
    "check",
    "have_of",
    "keeps_every_token",
    "lookahead_of",
    "numbered",
    "page_tokens",
    "replies_match_prompts",
    "required_layout",
    "tables_of",
    "window_of",
]
