"""Fetching a prefix from the memory tier within the step that computes the rest of the prompt."""

from typing import Any

import vllm

from akv.integrations.vllm import layout
from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.requests import RequestRecord


class InlineFetches:
    """Spares a request the empty steps in which vLLM would wait for its fetch.

    The forward pass waits for such a fetch, so it is only for a request that is alone in the
    engine, and only if the memory tier is the one place to fetch from.

    If the fetch falls short, the step has computed from blocks that were never filled. vLLM then
    drops the step's output, removes the blocks from its prefix cache, and computes the prompt.
    Until that is known no other request is admitted, and `RequestRecord.loading` keeps the blocks
    from being sent or published.
    """

    def __init__(self, context: SchedulerContext) -> None:
        config, caches, options = context.config, context.caches, context.options
        parallel, self._manager = config.parallel_config, context.manager
        self._possible = (
            options.has_store("memory")
            and len(options.stores) == 1
            and parallel.pipeline_parallel_size == parallel.data_parallel_size == 1
            and not caches.needs_kv_cache_zeroing  # which vLLM would do after the fetch has begun
            # vLLM recovers only under this policy and with one group. 0.35 keeps the next step.
            and not vllm.__version__.startswith("0.35.")
            and config.kv_transfer_config.kv_load_failure_policy == "recompute"
            and len(caches.kv_cache_groups) == 1
            and layout.keeps_every_token(caches)
        )
        self._record: RequestRecord | None = None

    @property
    def in_doubt(self) -> bool:
        """Whether vLLM's prefix cache may have blocks that a fetch has not filled."""
        return self._record is not None and self._record.loading

    def suits(self, request: Any, requests: int) -> bool:
        """Whether a request may have one, when the engine has so many `requests` in all."""
        return self._possible and requests == 1 and not request.num_output_tokens

    def begin(self, record: RequestRecord) -> None:
        self._record = record

    def finish(self, record: RequestRecord) -> None:
        """vLLM does not recover a request that was aborted, so remove its blocks for it."""
        if record is self._record:
            if record.loading:
                self._manager.evict_blocks(set(self._manager.get_block_ids(record.id)[0]))
            self._record = None
