"""The scheduler side of prefix stores: lookups, fetches, and publishing prompts chunk by chunk."""

import math
import time
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import akv
from akv.integrations.common import Fetch, Publish
from akv.integrations.vllm import layout
from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.requests import RequestRecord


@dataclass
class _Prefix:
    prompt: akv.Prompt
    epoch: int | None  # the epoch of the weights that `prompt` is named for
    lookup: Future[int] | None = None
    due: float = math.inf  # when a lookup that still waits its turn becomes a miss
    stored: int = 0  # leading tokens that a store has, or has been given


class Prefixes:
    """Looks up, fetches and publishes prompts. It does nothing unless the connector has stores."""

    def __init__(self, context: SchedulerContext) -> None:
        self.lookup: akv.PrefixLookup | None = None
        self._context, self._stack = context, ExitStack()
        self._sizes = layout.page_tokens(context.config, context.caches)
        self._step = math.lcm(*self._sizes)
        self._prefixes: dict[str, _Prefix] = {}
        self._publishes: set[str] = set()  # the orders that have not been released

    @property
    def publishing(self) -> bool:
        return bool(self._publishes)

    def open(self) -> None:
        stores, catalog = self._context.options.stores, self._context.ranks.handshake.catalog
        if stores and catalog and self.lookup is None:
            self.lookup = self._stack.enter_context(akv.PrefixLookup(catalog, stores))

    def close(self) -> None:
        self.lookup = None
        self._stack.close()

    def name(self, record: RequestRecord) -> None:
        """Name a request's prompt for the weights with which it is about to be admitted."""
        known = self._prefixes.get(record.id)
        if self.lookup is None or record.content is None or (known and known.epoch == record.epoch):
            return
        if prompt := record.content.prompt(self._context.ranks.weights):
            self._prefixes[record.id] = _Prefix(prompt, record.epoch)

    def offer(self, record: RequestRecord) -> int | None:
        """How many leading tokens the stores have, or `None` until they have answered."""
        if self.lookup is None or (prefix := self._prefixes.get(record.id)) is None:
            return 0
        most = len(prefix.prompt) - 1
        if most - record.have < self._step:
            return 0
        if prefix.lookup is None:
            prefix.lookup = self.lookup.submit(prefix.prompt, tokens=most)
            prefix.due = time.monotonic() + self._context.options.load_timeout
        elif time.monotonic() > prefix.due:
            prefix.lookup.cancel()  # unless it has been answered
        if not prefix.lookup.done():
            return None
        return 0 if prefix.lookup.cancelled() else prefix.lookup.result()

    def fetch(self, record: RequestRecord, blocks: Any, lacking: int) -> None:
        prompt, have = self._prefixes[record.id].prompt, record.have
        pages = layout.tables_of(self._context.caches, blocks.get_block_ids())
        self._context.before.append(Fetch(record.id, prompt, pages, have, have + lacking))

    def skip(self, record: RequestRecord, tokens: int) -> None:
        """Never publish the first `tokens` of a request."""
        if prefix := self._prefixes.get(record.id):
            prefix.stored = max(prefix.stored, tokens)

    def scheduled(self, record: RequestRecord, count: int) -> None:
        """Order the prompt's blocks that this step completes, to be published at its end."""
        context = self._context
        if (prefix := self._prefixes.get(record.id)) is None or not context.may_share(record):
            return
        have, history = prefix.stored, record.request.num_computed_tokens
        tokens = min(history + count, len(prefix.prompt))
        if tokens // self._step <= have // self._step:
            return
        held = context.manager.get_blocks(record.id)
        name = context.pins.add(
            block
            for table, size in zip(held.blocks, self._sizes, strict=True)
            for block in table[have // size : tokens // size]
        )
        pages, prefix.stored = layout.tables_of(context.caches, held.get_block_ids()), tokens
        history = min(history, tokens)
        context.after.append(Publish(name, prefix.prompt, pages, have, tokens, history))
        self._publishes.add(name)

    def released(self, name: str) -> None:
        self._publishes.discard(name)

    def finish(self, request_id: str) -> None:
        self._prefixes.pop(request_id, None)
