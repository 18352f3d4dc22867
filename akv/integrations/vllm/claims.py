"""The scheduler side of receiving: deciding which request redeems each ticket."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

import akv
from akv.integrations.common import Cancel, Decline, Expect, Receive, fits_weights
from akv.integrations.vllm import layout
from akv.integrations.vllm.context import Context
from akv.integrations.vllm.messages import OptionalReceive
from akv.integrations.vllm.requests import Record
from akv.integrations.vllm.tickets import Offer

logger = init_logger("vllm.akv")

_OTHER_WEIGHTS = (
    "Computing %r here: its ticket is for other weights. If both engines have had the same update, "
    "give them the same weight_version"
)
_REMEMBERED = 16384
_WORTH_LOADING = 64  # tokens of an earlier turn; fewer are computed sooner than they are loaded


@dataclass
class _Claim:
    ticket: akv.Ticket
    tokens: int  # that this request can take
    optional: bool  # it is a prefill that reads an earlier turn


class Claims:
    """All samples and prompts of one API request come with the same ticket.

    The first that it fits is its *holder*, and receives or declines it. Others that it fits wait,
    and then find the pages in vLLM's prefix cache. The rest compute their own.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._claims: dict[str, _Claim] = {}
        self._holders: dict[akv.Ticket, str] = {}
        self._spent: OrderedDict[akv.Ticket, None] = OrderedDict()
        self._queued: dict[str, akv.Ticket] = {}  # holders that have arrived since the last step

    def arrive(self, record: Record) -> None:
        params, request = record.params, record.request
        optional = not params.get("do_remote_prefill")
        if optional and not (params.get("do_remote_decode") and params.get("akv_ticket")):
            return
        try:
            offer = Offer.from_params(params)
        except akv.AkvError as error:
            logger.warning("Computing %r here, for want of a ticket: %s", _key(record), error)
            return
        content = None if request.skip_reading_external_kv else record.content
        tokens = 0 if content is None else offer.shared_with(content)
        self._claims[record.id] = _Claim(offer.ticket, tokens, optional)
        if not tokens and not request.abort_immediately:  # vLLM's stand-in for one that it rejected
            logger.info("Computing %r here: its ticket is for another prompt", _key(record))
        if tokens and self._is_new(offer.ticket):
            self._holders[offer.ticket] = record.id
            self._queued[record.id] = offer.ticket

    def step(self) -> None:
        """Keep the offers open for the new holders that this step has left in the queue."""
        self._context.before += map(Expect, self._queued.values())
        self._queued.clear()

    def offer(self, record: Record) -> int | None:
        """How many leading tokens it can receive, or `None` while it should wait for the holder."""
        claim = self._claims.get(record.id)
        if claim is None or not claim.tokens or claim.ticket not in self._holders:
            return 0
        if self._holders[claim.ticket] != record.id:
            return None
        if not fits_weights(claim.ticket, self._context.ranks.weights):
            logger.warning(_OTHER_WEIGHTS, _key(record))
        elif not claim.optional or claim.tokens - record.have >= _WORTH_LOADING:
            return claim.tokens
        self.finish(record.id)
        return 0

    def admit(self, record: Record, blocks: Any, lacking: int) -> bool:
        """Return whether the `lacking` tokens come from the ticket."""
        if (claim := self._claims.get(record.id)) is None:
            return False
        if not lacking or self._holders.get(claim.ticket) != record.id:
            if not lacking and claim.tokens:
                self.finish(record.id)
            return False
        self._queued.pop(record.id, None)
        context, tokens = self._context, record.have + lacking
        kind = OptionalReceive if claim.optional else Receive
        try:
            have = layout.have_of(context.config, context.caches, blocks, record.have, tokens)
        except akv.PageError as error:  # vLLM now waits for a load, so let it have one that fails
            logger.error("Cannot load %r: %s", _key(record), error)
            context.before += kind(record.id, claim.ticket, {}, {}, tokens), Cancel(record.id)
        else:
            pages = layout.tables_of(context.caches, blocks.get_block_ids())
            context.before.append(kind(record.id, claim.ticket, pages, have, tokens))
        return True

    def is_optional(self, request_id: str) -> bool:
        return self._claims[request_id].optional

    def finish(self, request_id: str, *, received: bool = False) -> None:
        """Decline a ticket that nobody here will use. A failed receive may not have reached it."""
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

    def _is_new(self, ticket: akv.Ticket) -> bool:
        return ticket not in self._holders and ticket not in self._spent


def _key(record: Record) -> str:
    return record.id[-200:]  # a client chooses most of it
