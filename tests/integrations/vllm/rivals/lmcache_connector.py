"""LMCache's connector, unedited, with three names that it needs and that vLLM no longer has.

They take no part in a copy. These versions are right for a model with full attention alone.
"""

from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core.sched.output import CachedRequestData

interface.get_kv_cache_spec_kind = lambda spec: interface.KVCacheSpecKind.FULL_ATTENTION
interface.KVCacheGroup.kv_cache_spec = property(
    lambda group: next(iter(group.kv_cache_specs.values()))
)
CachedRequestData.resumed_req_ids = frozenset()  # vLLM now lists those among the new requests

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector  # noqa: E402

__all__ = ["LMCacheMPConnector"]
