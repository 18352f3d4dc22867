"""Remembering which blocks of vLLM's prefix cache lack this engine's drafter's part."""

from collections import OrderedDict
from typing import Any

from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.requests import RequestRecord


class UndraftedBlocks:
    """A source with no drafter leaves the drafter's layers of the received blocks unwritten.

    Those blocks enter vLLM's prefix cache, and no request that hits them may publish them. Any such
    hit passes through the first of them, so only the hash of that one is kept.
    """

    def __init__(self, context: SchedulerContext) -> None:
        self._pool = context.manager.block_pool
        self._size = self._pool.hash_block_size
        self._groups = range(len(context.caches.kv_cache_groups))
        self._most = 2 * context.caches.num_blocks
        self._hashes = OrderedDict[Any, None]()

    def note(self, record: RequestRecord) -> None:
        """Remember a request's first such block, if it has one and that has a hash yet."""
        if record.undrafted_from is not None:
            for first in record.request.block_hashes[record.undrafted_from // self._size :][:1]:
                self._hashes[first] = None
        if len(self._hashes) > self._most:
            self._hashes.popitem(last=False)

    def are_hit(self, record: RequestRecord) -> bool:
        """Whether vLLM's prefix cache has given a request any of them."""
        hashes = record.request.block_hashes[: record.have // self._size] if self._hashes else ()
        for each in (hit := [each for each in hashes if each in self._hashes]):
            self._hashes.move_to_end(each)
        return bool(hit)

    def forget_evicted(self, record: RequestRecord) -> None:
        """Forget those that a request has missed, unless vLLM still has the old ones."""
        hashes = record.request.block_hashes[record.have // self._size :] if self._hashes else ()
        for each in filter(self._hashes.__contains__, hashes):
            if not any(self._pool.get_cached_block(each, [group]) for group in self._groups):
                del self._hashes[each]
