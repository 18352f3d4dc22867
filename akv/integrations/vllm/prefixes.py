"""The scheduler side of reading from prefix stores and from peers: lookups and fetches."""

import math
import time
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

import akv
from akv.integrations.common import Fetch
from akv.integrations.vllm import layout
from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.requests import RequestRecord

logger = init_logger("vllm.akv")

HINT = "akv_source"
_IGNORED = (
    f"Ignoring each {HINT} that is malformed or is not among this engine's peers. "
    "The debug log has the causes"
)
# Seconds that one step waits for new lookups. A memory tier answers sooner, and a request that is
# not answered within its step loses a whole one.
_PATIENCE = 0.003


@dataclass
class _Prefix:
    prompt: akv.Prompt
    epoch: int | None  # the epoch of the weights that `prompt` is named for
    lookup: Future[int] | None = None
    due: float = math.inf  # when a lookup that still waits its turn becomes a miss
    source: str | None = None  # the router's hint, if the lookup has accepted it


class Prefixes:
    """Looks up and fetches prompts. It does nothing unless the connector has stores."""

    def __init__(self, context: SchedulerContext) -> None:
        self.lookup: akv.PrefixLookup | None = None
        self._context, self._stack, self._catalog = context, ExitStack(), b""
        self._step = math.lcm(*layout.page_tokens(context.config, context.caches))
        self._has_memory, self._has_peers = map(context.options.has_store, ("memory", "peer"))
        self._prefixes: dict[str, _Prefix] = {}
        self._patience = _PATIENCE  # what is left of it in this step

    def open(self) -> None:
        """Have a lookup for the runtimes that run now. After a sleep they have other addresses."""
        options, catalog = self._context.options, self._context.ranks.handshake.catalog
        if options.stores and catalog != self._catalog:
            self.close()
            self.lookup, self._catalog = self._stack.enter_context(options.lookup(catalog)), catalog

    def close(self) -> None:
        for prefix in self._prefixes.values():
            _cancel(prefix)
        self.lookup = None
        self._stack.close()

    def name(self, record: RequestRecord) -> akv.Prompt | None:
        """Name a prompt for the weights that it will be admitted with. Return only a new name."""
        self.open()
        known = self._prefixes.get(record.id)
        if self.lookup is None or record.content is None or (known and known.epoch == record.epoch):
            return None
        self.finish(record.id)
        if prompt := record.content.prompt(self._context.ranks.weights):
            self._prefixes[record.id] = _Prefix(prompt, record.epoch)
        return prompt

    def offer(self, record: RequestRecord) -> int | None:
        """How many leading tokens the stores have, or `None` until they have answered."""
        if self.lookup is None or (prefix := self._prefixes.get(record.id)) is None:
            return 0
        if len(prefix.prompt) - 1 - record.have < self._step:
            return 0
        now = time.monotonic()
        if prefix.lookup is None:
            prefix.lookup = _submit(self.lookup, prefix, record, self.reply().get(HINT))
            prefix.due = now + self._context.options.load_timeout
            if self._has_memory and self._patience > 0:
                wait([prefix.lookup], self._patience)
                self._patience -= time.monotonic() - now
        elif now > prefix.due:
            prefix.lookup.cancel()  # unless it has been answered
        if not prefix.lookup.done():
            return None
        return 0 if prefix.lookup.cancelled() else prefix.lookup.result()

    def fetch(self, record: RequestRecord, blocks: Any, lacking: int) -> Fetch:
        context, prefix, have = self._context, self._prefixes[record.id], record.have
        pages, tokens = layout.tables_of(context.caches, blocks.get_block_ids()), have + lacking
        if context.events:  # the fetch copies what it finds to the faster tiers
            context.events.describe(record.request, prefix.prompt, 0, tokens, tokens)
        return Fetch(record.id, prefix.prompt, pages, have, tokens, prefix.source)

    def may_use_peers(self, record: RequestRecord) -> bool:
        """Whether a request's fetch may bring pages that none of this engine's own tiers has."""
        prefix = self._prefixes.get(record.id)
        return self._has_peers or (prefix is not None and prefix.source is not None)

    def reply(self) -> dict[str, str]:
        """Return the `kv_transfer_params` with which another engine can use this one's memory."""
        sources = self._context.ranks.handshake.sources
        return {HINT: sources[0].partition("#")[0]} if self._has_memory and sources else {}

    def step(self) -> None:
        self._patience = _PATIENCE

    def finish(self, request_id: str) -> None:
        if prefix := self._prefixes.pop(request_id, None):
            _cancel(prefix)


def _submit(
    lookup: akv.PrefixLookup, prefix: _Prefix, record: RequestRecord, own: str | None
) -> Future[int]:
    """Start a lookup with the request's hint or, if that is of no use, without it."""
    prompt, hint = prefix.prompt, record.params.get(HINT)
    if hint not in (None, own):
        try:
            if not isinstance(hint, str):
                raise akv.AddressError(f"it is a {type(hint).__name__}, and not an address")
            answer = lookup.submit(prompt, tokens=len(prompt) - 1, source=hint)
        except akv.AkvError as error:
            logger.warning_once(_IGNORED)
            logger.debug("Ignoring the %s of %r: %s", HINT, record.key, error)
        else:
            prefix.source = hint
            return answer
    return lookup.submit(prompt, tokens=len(prompt) - 1)


def _cancel(prefix: _Prefix) -> None:
    if prefix.lookup is not None:
        prefix.lookup.cancel()
