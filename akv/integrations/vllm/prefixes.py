"""The scheduler side of reading from prefix stores: lookups and fetches."""

import math
import time
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import akv
from akv.integrations.common import Fetch
from akv.integrations.vllm import layout
from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.requests import RequestRecord


@dataclass
class _Prefix:
    prompt: akv.Prompt
    epoch: int | None  # the epoch of the weights that `prompt` is named for
    lookup: Future[int] | None = None
    due: float = math.inf  # when a lookup that still waits its turn becomes a miss


class Prefixes:
    """Looks up and fetches prompts. It does nothing unless the connector has stores."""

    def __init__(self, context: SchedulerContext) -> None:
        self.lookup: akv.PrefixLookup | None = None
        self._context, self._stack = context, ExitStack()
        self._step = math.lcm(*layout.page_tokens(context.config, context.caches))
        self._prefixes: dict[str, _Prefix] = {}

    def open(self) -> None:
        stores, catalog = self._context.options.stores, self._context.ranks.handshake.catalog
        if stores and catalog and self.lookup is None:
            self.lookup = self._stack.enter_context(akv.PrefixLookup(catalog, stores))

    def close(self) -> None:
        self.lookup = None
        self._stack.close()

    def name(self, record: RequestRecord) -> akv.Prompt | None:
        """Name a prompt for the weights that it will be admitted with. Return only a new name."""
        known = self._prefixes.get(record.id)
        if self.lookup is None or record.content is None or (known and known.epoch == record.epoch):
            return None
        if prompt := record.content.prompt(self._context.ranks.weights):
            self._prefixes[record.id] = _Prefix(prompt, record.epoch)
        return prompt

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

    def finish(self, request_id: str) -> None:
        self._prefixes.pop(request_id, None)
