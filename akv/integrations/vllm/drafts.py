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
        self._size = context.manager.block_pool.hash_block_size
        self._most = 2 * context.caches.num_blocks
        self._hashes = OrderedDict[Any, None]()

    def received(self, record: RequestRecord, have: int) -> None:
        """Note a receive with no drafts after `have` tokens, once the next block has a hash."""
        for first in record.request.block_hashes[have // self._size :][:1]:
            self._hashes[first] = None
        if len(self._hashes) > self._most:
            self._hashes.popitem(last=False)

    def are_hit(self, record: RequestRecord) -> bool:
        """Whether vLLM's prefix cache has given a request any of them."""
        hashes = record.request.block_hashes[: record.have // self._size] if self._hashes else ()
        for each in (hit := [each for each in hashes if each in self._hashes]):
            self._hashes.move_to_end(each)
        return bool(hit)

    def replaced(self, record: RequestRecord) -> None:
        """Note that a request computes or loads, with drafts, all that it has not hit."""
        for each in (
            record.request.block_hashes[record.have // self._size :] if self._hashes else ()
        ):
            self._hashes.pop(each, None)
