"""The scheduler side of prefix stores: lookups, fetches, and publishing prompts chunk by chunk."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import akv
from akv.integrations.vllm import layout
from akv.integrations.vllm.messages import Fetch, Order, Publish, Report
from akv.integrations.vllm.options import Options
from akv.integrations.vllm.scope import prompt_of


@dataclass
class _Prefix:
    request: Any
    prompt: akv.Prompt
    lookup: Future[int] | None = None
    due: float = math.inf  # when a lookup that still waits its turn becomes a miss
    stored: int = 0  # leading tokens that a store has, or has been given
    limit: float = math.inf  # the least that a rank's fetch has brought
    fetching: int = 0

    @property
    def offer(self) -> int:
        if self.lookup is None or self.lookup.cancelled():
            return 0
        return int(min(self.lookup.result(), self.limit))


@dataclass
class _Pin:
    """Keeps blocks from reuse, even if their request is preempted or its window moves on."""

    blocks: list[Any]
    ranks: int  # that have not released them


class Prefixes:
    def __init__(
        self,
        config: Any,
        manager: Any,
        options: Options,
        lookup: akv.PrefixLookup | None,
        order: Callable[[Order], None],
    ) -> None:
        self._manager, self._options, self._lookup, self._order = manager, options, lookup, order
        self._caches, self._ranks = manager.kv_cache_config, config.parallel_config.world_size
        groups = self._caches.kv_cache_groups
        self._sizes = [group.kv_cache_spec.block_size for group in groups]
        self._step = math.lcm(*self._sizes)
        self._prefixes: dict[str, _Prefix] = {}
        self._pins: dict[int, _Pin] = {}
        self._numbers = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._pins)

    def arrive(self, request: Any) -> None:
        if self._lookup is not None and (prompt := prompt_of(request, self._options.adapters)):
            self._prefixes[request.request_id] = _Prefix(request, prompt)

    def offer(self, request_id: str, have: int) -> int | None:
        """How many leading tokens the stores have, or `None` until they have answered."""
        if self._lookup is None or (prefix := self._prefixes.get(request_id)) is None:
            return 0
        most = len(prefix.prompt) - 1
        if most - have < self._step or prefix.request.skip_reading_prefix_cache:
            return 0
        if prefix.lookup is None:
            prefix.lookup = self._lookup.submit(prefix.prompt, tokens=most)
            prefix.due = time.monotonic() + self._options.load_timeout
        elif time.monotonic() > prefix.due:
            prefix.lookup.cancel()  # unless it has been answered
        return prefix.offer if prefix.lookup.done() else None

    def fetch(self, request_id: str, blocks: Sequence[Sequence[int]], lacking: int) -> None:
        prefix, pages = self._prefixes[request_id], layout.tables_of(self._caches, blocks)
        prefix.fetching = tokens = prefix.offer
        self._order(Fetch(request_id, prefix.prompt, pages, tokens - lacking, tokens))

    def loaded(self, request_id: str) -> None:
        """A request gets one load. vLLM would count its whole prompt against a second, for ever."""
        if (prefix := self._prefixes.get(request_id)) is None:
            return
        arrived, request = int(min(prefix.limit, prefix.fetching)), prefix.request
        if arrived < prefix.fetching:
            # Reporting a failure could fail the request, and a store must not. So this does what
            # vLLM's recompute policy would. A window has no blocks for a shorter prefix.
            if not arrived or not layout.keeps_every_token(self._caches):
                self._manager.free(request)
                arrived = 0
            request.num_computed_tokens = arrived
        prefix.stored, prefix.fetching, prefix.limit = max(prefix.stored, arrived), 0, 0

    def publish(self, scheduled: Mapping[str, int]) -> None:
        """Order the prompts' blocks that this step completes, to be published after it."""
        for request_id, count in scheduled.items():
            if (prefix := self._prefixes.get(request_id)) is None:
                continue
            have, history = prefix.stored, prefix.request.num_computed_tokens
            tokens = min(history + count, len(prefix.prompt))
            if tokens // self._step <= have // self._step:
                continue
            held = self._manager.get_blocks(request_id)
            blocks = [
                block
                for table, size in zip(held.blocks, self._sizes, strict=True)
                for block in table[have // size : tokens // size]
                if not block.is_null
            ]
            self._manager.block_pool.touch(blocks)
            number, pages = (
                next(self._numbers),
                layout.tables_of(self._caches, held.get_block_ids()),
            )
            self._pins[number], prefix.stored = _Pin(blocks, self._ranks), tokens
            self._order(Publish(number, prefix.prompt, pages, have, tokens, min(history, tokens)))

    def hear(self, report: Report) -> None:
        for request_id, tokens in report.fetched:
            if prefix := self._prefixes.get(request_id):
                prefix.limit = min(prefix.limit, tokens)
        for number in report.published:
            pin = self._pins[number]
            pin.ranks -= 1
            if not pin.ranks:
                self._manager.block_pool.free_blocks(reversed(self._pins.pop(number).blocks))

    def finish(self, request_id: str) -> None:
        self._prefixes.pop(request_id, None)
