"""The scheduler side of receiving: deciding which request redeems each ticket."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

import akv
from akv.integrations.common import Cancel, Decline, Expect, Receive, fits_prompt, fits_weights
from akv.integrations.vllm import layout
from akv.integrations.vllm.context import SchedulerContext
from akv.integrations.vllm.messages import OptionalReceive
from akv.integrations.vllm.requests import RequestRecord
from akv.integrations.vllm.tickets import Offer, with_drafter

logger = init_logger("vllm.akv")

_OTHER_WEIGHTS = (
    "Computing %r here: its ticket is for other weights. If both engines have had the same update, "
    "give them the same weight_version"
)
_REMEMBERED = 16384
_WORTH_LOADING = 64  # tokens of an earlier turn; fewer are computed sooner than they are loaded


@dataclass
class _TicketUse:
    ticket: akv.Ticket
    tokens: int  # how many of the ticket's tokens this request can take
    optional: bool  # the request is a prefill that loads an earlier turn


class Claims:
    """Decides which request receives each ticket.

    vLLM gives all the samples and prompts of one API request the same ticket.

    The first request that the ticket fits is its *holder*, and receives or declines it. Other
    requests that it fits wait for the holder, and then find the pages in vLLM's prefix cache. The
    rest compute their own pages.
    """

    def __init__(self, context: SchedulerContext) -> None:
        self._context = context
        self._claims: dict[str, _TicketUse] = {}
        self._holders: dict[akv.Ticket, str] = {}
        self._spent: OrderedDict[akv.Ticket, None] = OrderedDict()
        self._queued: dict[str, akv.Ticket] = {}  # holders that have arrived since the last step

    @property
    def busy(self) -> bool:
        return bool(self._queued)

    def arrive(self, record: RequestRecord) -> None:
        params, request = record.params, record.request
        optional = not params.get("do_remote_prefill")
        if optional and not (params.get("do_remote_decode") and params.get("akv_ticket")):
            return
        try:
            offer = Offer.from_params(params)
        except akv.AkvError as error:
            logger.warning("Computing %r here, for want of a ticket: %s", record.key, error)
            return
        tokens = 0
        if record.content is not None and not request.skip_reading_external_kv:
            tokens = offer.shared_with(record.content)
            if not (tokens or optional) and offer.has_media_for(record.content):
                tokens = record.uncomputable = offer.ticket.tokens
                record.isolate(offer.ticket)
        self._claims[record.id] = _TicketUse(offer.ticket, tokens, optional)
        if not tokens and not request.abort_immediately:  # vLLM's stand-in for a rejected request
            logger.info("Computing %r here: its ticket is for another prompt", record.key)
        if tokens and self._is_new(offer.ticket):
            self._holders[offer.ticket] = record.id
            self._queued[record.id] = offer.ticket

    def step(self) -> None:
        """Keep the offers open for the new holders that this step has left in the queue."""
        self._context.before += map(Expect, self._queued.values())
        self._queued.clear()

    def offer(self, record: RequestRecord) -> int | None:
        """How many leading tokens a request can receive, or `None` to wait for the holder."""
        claim = self._claims.get(record.id)
        if claim is None or not claim.tokens:
            return 0
        if self._holders.get(claim.ticket, record.id) != record.id:
            return None
        if claim.ticket not in self._holders:
            return 0
        if not fits_weights(claim.ticket, self._context.ranks.weights):
            logger.warning(_OTHER_WEIGHTS, record.key)
        elif not claim.optional or claim.tokens - record.have >= _WORTH_LOADING:
            return claim.tokens
        self.finish(record.id)
        return 0

    def admit(self, record: RequestRecord, blocks: Any, lacking: int) -> bool:
        """Order a receive of the `lacking` tokens if the ticket has them. Return whether it has."""
        if (claim := self._claims.get(record.id)) is None or not claim.tokens:
            return False
        if not lacking:
            self.finish(record.id)
        if not lacking or self._holders.get(claim.ticket) != record.id:
            return False
        self._queued.pop(record.id, None)
        tokens = record.have + lacking
        kind = OptionalReceive if claim.optional else Receive
        try:
            pages, have = self._destination(record, claim.ticket, blocks, tokens)
        except akv.AkvError as error:  # vLLM already waits for a load, so order one that fails
            logger.error("Cannot load %r: %s", record.key, error)
            self._context.before += kind(record.id, claim.ticket, {}, {}, tokens), Cancel(record.id)
        else:
            self._context.before.append(kind(record.id, claim.ticket, pages, have, tokens))
        return True

    def has_ticket(self, request_id: str) -> bool:
        return request_id in self._claims

    def is_optional(self, request_id: str) -> bool:
        return self._claims[request_id].optional

    def brings_drafts(self, record: RequestRecord) -> bool:
        """Whether a receive leaves the KV of this engine's drafter as this engine would have.

        The source may lack the drafter, or its drafter may have looked ahead to another token.
        """
        context, ticket, content = self._context, self._claims[record.id].ticket, record.content
        if not context.drafter:
            return True
        read = ticket.tokens + layout.lookahead_of(context.config)
        if content is None or read > len(content.tokens):
            return False
        return fits_prompt(ticket, with_drafter(content, read, context.drafter))

    def finish(self, request_id: str, *, received: bool = False) -> None:
        """Forget a request, and decline its ticket if no request here will use it.

        A ticket is declined after a failed receive too, which may never have reached the source.
        """
        if (claim := self._claims.pop(request_id, None)) is None:
            return
        self._queued.pop(request_id, None)
        if self._holders.get(ticket := claim.ticket) == request_id or self._is_new(ticket):
            self._holders.pop(ticket, None)
            self._spent[ticket] = None
            if len(self._spent) > _REMEMBERED:
                self._spent.popitem(last=False)
            if not received:
                self._context.before.append(Decline(ticket))

    def _destination(
        self, record: RequestRecord, ticket: akv.Ticket, blocks: Any, tokens: int
    ) -> tuple[layout.Tables, dict[str, int]]:
        """Return a receive's `pages` and `have`, or raise the reason why there must be none."""
        context = self._context
        if tokens != ticket.tokens and not layout.keeps_every_token(context.caches):
            raise akv.PageError("vLLM asks for a part of a cache that cannot be divided")
        have = layout.have_of(context.config, context.caches, blocks, record.have, tokens)
        return layout.tables_of(context.caches, blocks.get_block_ids()), have

    def _is_new(self, ticket: akv.Ticket) -> bool:
        return ticket not in self._holders and ticket not in self._spent
