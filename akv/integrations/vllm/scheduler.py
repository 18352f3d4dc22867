"""The scheduler side: it decides everything, so that all ranks make the same calls."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import akv
from akv.integrations.vllm.handoffs import Claims, Offers
from akv.integrations.vllm.messages import Introduction, Order, Orders
from akv.integrations.vllm.options import Options
from akv.integrations.vllm.prefixes import Prefixes


class Scheduler:
    def __init__(self, config: Any, manager: Any, options: Options, workers: Introduction) -> None:
        self._orders: list[Order] = []
        self._stack, caches, order = ExitStack(), manager.kv_cache_config, self._orders.append
        lookup = None
        if options.stores:
            lookup = self._stack.enter_context(akv.PrefixLookup(workers.catalog, options.stores))
        self._offers = Offers(config, caches, options, workers.sources, order)
        self._claims = Claims(caches, options, order)
        self._prefixes = Prefixes(config, manager, options, lookup, order)

    @property
    def busy(self) -> bool:
        """Whether vLLM must keep stepping, even with no request."""
        return bool(self._orders) or self._prefixes.busy

    @property
    def publishing(self) -> bool:
        return self._prefixes.busy

    def arrive(self, request: Any) -> None:
        self._offers.arrive(request)  # first, because it may shorten the prompt
        self._claims.arrive(request)
        self._prefixes.arrive(request)

    def lacking(self, request_id: str, have: int) -> int | None:
        """How many tokens after `have` can be loaded, or `None` to be asked again."""
        if (tokens := self._claims.offer(request_id)) == 0:
            tokens = self._prefixes.offer(request_id, have)
        return None if tokens is None else max(0, tokens - have)

    def admit(self, request_id: str, blocks: Sequence[Sequence[int]], lacking: int) -> None:
        if not self._claims.admit(request_id, blocks, lacking) and lacking:
            self._prefixes.fetch(request_id, blocks, lacking)

    def step(self, output: Any) -> Orders:
        orders = Orders(self._orders.copy())
        self._orders.clear()
        self._prefixes.publish(output.num_scheduled_tokens)  # these go out with the next step
        return orders

    def hear(self, output: Any) -> None:
        if output.kv_connector_worker_meta is not None:
            self._prefixes.hear(output.kv_connector_worker_meta)
        for request_id in output.finished_recving or ():
            self._claims.loaded(request_id, failed=request_id in output.failed_recving)
            self._prefixes.loaded(request_id)
        for request_id in output.finished_sending or ():
            self._offers.released(request_id)

    def finish(
        self, request: Any, blocks: Sequence[Sequence[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """vLLM itself keeps the blocks of a request that is aborted while it loads."""
        self._claims.finish(request.request_id)
        self._prefixes.finish(request.request_id)
        return self._offers.finish(request, blocks)

    def close(self) -> None:
        self._stack.close()
