"""The scheduler side of publishing: a prompt chunk by chunk, and then the reply."""

import math
from dataclasses import dataclass, replace
from typing import Any

from vllm.v1.request import RequestStatus

import akv
from akv.integrations.common import Order, Publish
from akv.integrations.vllm import layout
from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.requests import RequestRecord
from akv.integrations.vllm.windows import KeptWindows

# Each publish hashes its request from the first token. So a reply that is still being generated is
# published only when it has grown by this many tokens, and by this share of the request.
_LEAST_STRIDE, _STRIDE_SHARE = 512, 16


@dataclass
class _Publication:
    prompt: akv.Prompt
    stored: int = 0  # leading tokens that a store has, or has been given
    due: float = 0  # the request's length at which there is more to do; 0 until its prompt is done


class Publishes:
    """Decides what is published, and pins it until every rank has copied it.

    A prompt's tokens are known in advance, so its blocks can leave with the step that computes
    them. A reply's blocks leave only after vLLM has seen the output of that step. By then it has
    replaced its placeholders with tokens, and has taken back the drafts that were rejected.
    """

    def __init__(self, context: SchedulerContext) -> None:
        self._context, self._windows = context, KeptWindows(context)
        self._sizes = layout.page_tokens(context.config, context.caches)
        self._step, self._lookahead = math.lcm(*self._sizes), layout.lookahead_of(context.config)
        self._has_replies = layout.replies_match_prompts(context.config, context.caches)
        # It then leaves after the first token, and does not delay that. A window would have moved.
        self._last_chunk_waits = self._has_replies and layout.keeps_every_token(context.caches)
        self._progress: dict[str, _Publication] = {}
        self._open: set[str] = set()  # the orders that have not been released

    def begin(self, record: RequestRecord, prompt: akv.Prompt) -> None:
        """Publish a request that is about to be admitted, under this name."""
        self._progress[record.id] = _Publication(prompt)

    def skip(self, record: RequestRecord, tokens: int) -> None:
        """Never publish the first `tokens` of a request."""
        if progress := self._progress.get(record.id):
            progress.stored = max(progress.stored, tokens)

    def forget(self, record: RequestRecord) -> None:
        """Publish nothing more of a request."""
        self._progress.pop(record.id, None)
        self._windows.release(record.id)

    def scheduled(self, record: RequestRecord, count: int) -> None:
        progress = self._progress.get(record.id)
        if progress is None or record.request.num_tokens < progress.due:
            return
        if not self._context.is_current(record):
            self.forget(record)
        elif progress.due:
            self._follow_reply(record, progress)
        else:
            self._follow_prompt(record, progress, count)

    def finish(self, record: RequestRecord) -> None:
        """Publish the rest, also after an abort, which is how a stop string ends a request."""
        progress, request = self._progress.get(record.id), record.request
        sound = request.status != RequestStatus.FINISHED_ERROR
        replied = progress is not None and progress.due > 0 and self._has_replies
        if progress and replied and sound and self._context.may_share(record):
            self._publish_reply(record, progress, self._context.before)
        self.forget(record)

    def released(self, name: str) -> None:
        self._open.discard(name)

    def make_room(self) -> bool:
        """Free the blocks that are only kept in case. Return whether any are or will be free."""
        return self._windows.release_all() or bool(self._open)

    def _follow_prompt(self, record: RequestRecord, progress: _Publication, count: int) -> None:
        prompt, history = progress.prompt, record.request.num_computed_tokens
        tokens = min(history + count, len(prompt))
        if tokens == len(prompt) and self._last_chunk_waits:
            progress.due = tokens + 1
            return
        if self._boundary(tokens, len(prompt)) > progress.stored and not record.loading:
            tables = list(self._context.manager.get_blocks(record.id).blocks)
            order = self._order(record, prompt, tables, tokens, min(history, tokens))
            self._context.after.append(order)
        if tokens == len(prompt):
            progress.due = self._due(progress, 0) if self._has_replies else math.inf

    def _follow_reply(self, record: RequestRecord, progress: _Publication) -> None:
        boundary = self._boundary(_accepted(record.request), record.request.num_tokens)
        whole_prompt = self._boundary(len(progress.prompt), len(progress.prompt))
        if boundary >= self._next_publish(progress) or progress.stored < whole_prompt <= boundary:
            self._publish_reply(record, progress, self._context.after)
        self._windows.keep(record.id, progress.stored, boundary)
        progress.due = self._due(progress, boundary)

    def _publish_reply(
        self, record: RequestRecord, progress: _Publication, orders: list[Order]
    ) -> None:
        request, content = record.request, record.content
        boundary = self._boundary(accepted := _accepted(request), request.num_tokens)
        if content is None or boundary <= progress.stored:
            return
        tables, history = self._windows.tables(record.id, progress.stored)
        prompt = replace(content, tokens=request.all_token_ids[:]).prompt(
            self._context.ranks.weights
        )
        if prompt is not None and history <= accepted:
            orders.append(self._order(record, prompt, tables, max(boundary, history), history))

    def _order(
        self,
        record: RequestRecord,
        prompt: akv.Prompt,
        tables: list[Any],
        tokens: int,
        history: int,
    ) -> Publish:
        progress = self._progress[record.id]
        have, progress.stored = progress.stored, self._boundary(tokens, len(prompt))
        if self._context.events:
            self._context.events.describe(record.request, prompt, have, tokens, history)
        name = self._context.pins.add(
            block
            for table, size in zip(tables, self._sizes, strict=True)
            for block in table[have // size : tokens // size]
        )
        self._open.add(name)
        ids = [[block.block_id for block in table] for table in tables]
        pages = layout.tables_of(self._context.caches, ids)
        return Publish(name, prompt, pages, have, tokens, history)

    def _boundary(self, computed: int, known: int) -> int:
        """Return the longest prefix of whole blocks that is computed, and that can be named."""
        return max(0, min(computed, known - self._lookahead)) // self._step * self._step

    def _next_publish(self, progress: _Publication) -> int:
        return progress.stored + max(_LEAST_STRIDE, progress.stored // _STRIDE_SHARE)

    def _due(self, progress: _Publication, boundary: int) -> float:
        """Return the length at which a request next needs a look, which is at most once a block."""
        next_block = boundary + self._step + max(1, self._lookahead)
        needed = min(self._next_publish(progress), self._windows.safe_until(progress.stored))
        return max(next_block, needed)


def _accepted(request: Any) -> int:
    """Return how many leading tokens have their final KV. The last sampled token has none."""
    done = request.num_computed_tokens - request.num_in_flight_tokens
    return int(min(done, request.num_tokens - 1))
