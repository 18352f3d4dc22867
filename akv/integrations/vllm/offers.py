"""The scheduler side of sending: a prompt to decode, and a reply to the next turn's prefill."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from vllm.v1.request import RequestStatus

from akv.integrations.common import Cancel, Order, Send, ticket_for
from akv.integrations.vllm import layout, tickets
from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.prefixes import HINT
from akv.integrations.vllm.requests import RequestRecord

_COMPLETED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED
# For a completion with several prompts, vLLM returns the parameters of the first alone. A ticket
# for a later prompt could never reach decode.
_LATER_PROMPT = re.compile(r"(\d+_)?cmpl-.*-[1-9]\d*-[0-9a-f]{8}")
# With n > 1, vLLM makes a request "<index>_<id>" of each sample, and returns the parameters of one.
_SAMPLE = re.compile(r"^\d+_")

_PromptKey = tuple[str, ...]
"""The id of an API request, and then the digests of its prompt."""


@dataclass
class _PromptSend:
    name: str  # the name of the send's order
    offer: tickets.Offer
    handed_out: bool = False


class Offers:
    """Decides what this engine sends, and makes the tickets.

    A prompt's ticket leaves out its last token, which decode computes to get its logits.

    The samples of one API request share a send. Decode gets only one of their tickets, so separate
    sends would hold their blocks until their claim timeouts.
    """

    def __init__(self, context: SchedulerContext) -> None:
        self._context, config = context, context.config
        self._left_out = max(1, config.num_reprefillable_tokens)
        self._divisible = layout.keeps_every_token(context.caches)
        # Prefill must not compute the token that is left out if that would advance a recurrent
        # state, move a window off its block or change a drafter's cache.
        self._stops_short = config.num_reprefillable_tokens > 0 or not self._divisible
        self._planned: dict[str, tuple[int, _PromptKey]] = {}  # by request
        self._prompts: dict[_PromptKey, _PromptSend] = {}
        self._prompt_keys: dict[str, _PromptKey] = {}  # by order
        self._replies: dict[str, None] = {}  # the names of the replies' sends, the oldest first
        self._deadlines: dict[str, float] = {}  # of the orders that hold up a pause

    def arrive(self, record: RequestRecord) -> None:
        request, content = record.request, record.content
        tokens = request.num_prompt_tokens - self._left_out
        if not record.params.get("do_remote_decode") or content is None or tokens < 1:
            return
        if _LATER_PROMPT.fullmatch(record.id) or request.skip_reading_external_kv:
            return  # decode would load nothing
        if self._context.options.mamba_checkpoint_backoff:
            tokens = self._context.manager.get_state_checkpoint_tokens(tokens + 1) or tokens
        if self._stops_short and not self._shorten(request, tokens):
            return
        digests = tickets.digests_of(content, tokens)
        # A drafter that looks past the end of a shortened prompt reads a sampled token there.
        drafter, read = self._context.drafter, tokens + layout.lookahead_of(self._context.config)
        if drafter and read <= request.num_prompt_tokens:
            digests.append(tickets.with_drafter(content, read, drafter))
        self._planned[record.id] = tokens, (_SAMPLE.sub("", record.id), *digests)

    def scheduled(self, record: RequestRecord, count: int) -> None:
        """If this step completes the prompt and is the request's last, order a send after it.

        Waiting for `finish` would be slower, because vLLM first schedules another step or two.
        """
        request = record.request
        if record.id not in self._planned or request.max_tokens > 1:
            return
        if request.num_computed_tokens + count >= request.num_prompt_tokens:
            self._send_prompt(record, self._context.after)

    def finish(self, record: RequestRecord) -> dict[str, Any] | None:
        """Return the `kv_transfer_params` of the request's reply."""
        completed = record.request.status in _COMPLETED
        if not record.params.get("do_remote_decode"):
            routed = record.params.keys() - {HINT}  # a hint alone comes from any router
            return self._send_reply(record) if completed and routed else None
        sending = self._send_prompt(record, self._context.before) if completed else None
        _, key = self._planned.pop(record.id, (0, None))
        if not completed:
            if key in self._prompts and not self._prompts[key].handed_out:
                self._context.before.append(Cancel(self._prompts.pop(key).name))
            return None
        if sending is None:
            return tickets.NOTHING.copy()
        sending.handed_out = True
        params = self._params(record, sending.offer)
        return {"do_remote_prefill": True, "do_remote_decode": False} | params

    def released(self, name: str) -> None:
        self._replies.pop(name, None)
        self._deadlines.pop(name, None)
        key = self._prompt_keys.pop(name, None)
        if key in self._prompts and self._prompts[key].name == name:
            del self._prompts[key]

    def make_room(self) -> bool:
        """Free blocks by withdrawing the oldest reply, if any. Its next turn may never come."""
        self._context.before += map(Cancel, islice(self._replies, 1))
        return bool(self._replies)

    def wind_down(self) -> None:
        """Prepare for a pause: withdraw the replies, and give every other send a deadline.

        vLLM pauses only once no block is held, and a paused decode would keep the sends open.
        """
        self._context.before += map(Cancel, self._replies)
        deadline = time.monotonic() + self._context.options.claim_timeout
        self._deadlines = dict.fromkeys(self._prompt_keys, deadline) | self._deadlines

    def step(self) -> None:
        now = time.monotonic()
        self._context.before += (Cancel(name) for name, at in self._deadlines.items() if at < now)

    def withdraw(self) -> None:
        self._context.before += map(Cancel, [*self._prompt_keys, *self._replies])
        self._prompts.clear()

    def _shorten(self, request: Any, tokens: int) -> bool:
        media = (each.mm_position for each in request.mm_features)
        if any(each.offset + each.length > tokens for each in media):
            return False
        del request.prompt_token_ids[tokens:]
        # vLLM has a second list of the tokens, which this property gives once the two differ.
        del request.prefill_token_ids[tokens:]
        assert request.num_tokens == tokens
        request.num_prompt_tokens, request.max_tokens = tokens, 1
        request.truncate_block_hashes(
            self._context.caches.hash_block_size, self._context.config.num_hash_lookahead_tokens
        )
        return True

    def _send_prompt(self, record: RequestRecord, orders: list[Order]) -> _PromptSend | None:
        if record.id not in self._planned or not self._context.may_share(record):
            return None
        tokens, key = self._planned[record.id]
        if key not in self._prompts:
            order = self._send(record, tokens, digests=key[1:])
            self._prompts[key] = _PromptSend(order.name, tickets.Offer(order.ticket, []))
            self._prompt_keys[order.name] = key
            orders.append(order)
        return self._prompts[key]

    def _send_reply(self, record: RequestRecord) -> dict[str, Any] | None:
        context, request = self._context, record.request
        timeout, tokens = context.options.next_turn_timeout, self._tokens_of_reply(request)
        if not timeout or not tokens or record.content is None or not context.may_share(record):
            return None
        if _LATER_PROMPT.fullmatch(record.id) or _SAMPLE.match(record.id):
            return None
        content = replace(record.content, tokens=request.all_token_ids[:tokens])
        if self._divisible:
            digests, prefixes = tickets.prefixes_of(content, tokens)
        else:
            digests, prefixes = [content.digest(tokens)], []
        order = replace(self._send(record, tokens, digests), claim_timeout=timeout)
        context.before.append(order)
        self._replies[order.name] = None
        offer = tickets.Offer(order.ticket, prefixes)
        return {"do_remote_prefill": False, "do_remote_decode": True} | self._params(record, offer)

    def _tokens_of_reply(self, request: Any) -> int:
        if self._divisible:  # a step that is in flight may be computing drafts
            done = request.num_computed_tokens - request.num_in_flight_tokens
            return int(min(done, request.num_tokens - 1))
        # A state or a window is of use only if it has seen exactly the tokens that were kept.
        exact = self._context.config.speculative_config is None
        computed = int(request.num_computed_tokens)
        return computed if exact and computed <= request.num_tokens else 0

    def _send(self, record: RequestRecord, tokens: int, digests: Sequence[str]) -> Send:
        context, ranks = self._context, self._context.ranks
        ticket = ticket_for(record.id, ranks.handshake.sources, tokens, digests, ranks.weights)
        held = context.manager.get_blocks(record.id)
        name = context.pins.add(block for table in held.blocks for block in table)
        return Send(name, ticket, layout.tables_of(context.caches, held.get_block_ids()))

    def _params(self, record: RequestRecord, offer: tickets.Offer) -> dict[str, Any]:
        engine = self._context.config.kv_transfer_config.engine_id
        return offer.to_params(record.id, engine, self._context.manager.get_block_ids(record.id))
