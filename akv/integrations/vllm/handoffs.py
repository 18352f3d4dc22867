"""The scheduler side of prefill and decode: making tickets, and deciding who redeems each."""

import re
import secrets
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

import akv
from akv.integrations.vllm import layout
from akv.integrations.vllm.messages import Decline, Expect, Order, Receive, Send
from akv.integrations.vllm.options import Options
from akv.integrations.vllm.scope import content_of, key_of

logger = init_logger("vllm.akv")

_COMPLETED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED
_REMEMBERED = 16384
_DECLINE_WITHIN = 2.0  # a client's ticket may name anything, and must not fill the table of peers
# vLLM returns the parameters of a completion's first prompt alone, so no other could be redeemed.
_LATER_PROMPT = re.compile(r"(\d+_)?cmpl-.*-[1-9]\d*-[0-9a-f]{8}")


def _params(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


class Offers:
    """Prefill. A ticket leaves out the prompt's last token, from which decode gets its logits."""

    def __init__(
        self,
        config: Any,
        caches: Any,
        options: Options,
        sources: tuple[str, ...],
        order: Callable[[Order], None],
    ) -> None:
        self._caches, self._options, self._sources, self._order = caches, options, sources, order
        self._engine = config.kv_transfer_config.engine_id
        self._left_out = max(1, config.num_prefill_lookahead_tokens - 1)
        self._stops_short = self._left_out > 1 or not layout.keeps_every_token(caches)
        self._planned: dict[str, tuple[int, str]] = {}  # a request's tokens and content
        self._tickets: dict[tuple[str, str], akv.Ticket] = {}  # by family and content
        self._sending: dict[str, tuple[str, str]] = {}

    def arrive(self, request: Any) -> None:
        tokens = request.num_prompt_tokens - self._left_out
        if not _params(request).get("do_remote_decode") or tokens < 1:
            return
        if _LATER_PROMPT.fullmatch(request.request_id):
            return
        content = content_of(request, tokens, self._options.adapters)
        if content is None or request.skip_reading_prefix_cache:  # decode would load nothing
            return
        if self._stops_short:  # one more token would advance a state, or a window off its block
            ends = (
                each.mm_position.offset + each.mm_position.length for each in request.mm_features
            )
            if max(ends, default=0) > tokens:
                return
            request.prompt_token_ids = request.prompt_token_ids[:tokens]
            del request._all_token_ids[tokens:]
            request.num_prompt_tokens, request.max_tokens = tokens, 1
        self._planned[request.request_id] = tokens, content

    def finish(
        self, request: Any, blocks: Sequence[Sequence[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Return whether its blocks are being sent, and the parameters for decode."""
        tokens, content = self._planned.pop(request.request_id, (0, ""))
        if not _params(request).get("do_remote_decode") or request.status not in _COMPLETED:
            return False, None
        computed = request.num_computed_tokens
        if not tokens or computed < tokens or (self._stops_short and computed > tokens):
            return False, {"do_remote_prefill": False, "do_remote_decode": False}
        # With n > 1, vLLM makes a request "<index>_<id>" of each sample, and returns the parameters
        # of one. They share a send, or the others' blocks would wait for their claim timeouts.
        name = re.sub(r"^\d+_", "", request.request_id), content
        if first := name not in self._tickets:
            key = f"{key_of(request)}-{secrets.token_hex(8)}"
            ticket = akv.Ticket(key, source=self._sources, tokens=tokens, content=content)
            self._tickets[name], self._sending[request.request_id] = ticket, name
            self._order(Send(request.request_id, ticket, layout.tables_of(self._caches, blocks)))
        host, _, port = self._sources[0].removeprefix("tcp://").partition("#")[0].rpartition(":")
        return first, {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "akv_ticket": self._tickets[name].to_dict(),
            # Routers read these. Decode does not.
            "remote_engine_id": self._engine,
            "remote_request_id": request.request_id,
            "remote_block_ids": blocks,
            "remote_host": host,
            "remote_port": int(port),
        }

    def released(self, request_id: str) -> None:
        if name := self._sending.pop(request_id, None):
            del self._tickets[name]


@dataclass
class _Claim:
    ticket: akv.Ticket
    fits: bool  # the ticket is for this request's prompt
    receiving: bool = False


class Claims:
    """Decode. All samples and prompts of one API request come with the same ticket.

    The first that it fits is its *holder*, and receives or declines it. Others that it fits wait,
    and then find the pages in vLLM's prefix cache. The rest compute their own.
    """

    def __init__(self, caches: Any, options: Options, order: Callable[[Order], None]) -> None:
        self._caches, self._options, self._order = caches, options, order
        self._claims: dict[str, _Claim] = {}
        self._holders: dict[akv.Ticket, str] = {}
        self._spent: OrderedDict[akv.Ticket, None] = OrderedDict()

    def arrive(self, request: Any) -> None:
        if not (params := _params(request)).get("do_remote_prefill"):
            return
        try:
            ticket = akv.Ticket.from_dict(params.get("akv_ticket"))  # type: ignore[arg-type]
        except akv.AkvError as error:
            logger.warning("Computing %s here, for want of a ticket: %s", key_of(request), error)
            return
        fits = 0 < ticket.tokens < request.num_prompt_tokens and ticket.content == content_of(
            request, ticket.tokens, self._options.adapters
        )
        self._claims[request.request_id] = _Claim(ticket, fits)
        if not fits and not request.abort_immediately:  # vLLM's stand-in for one that it rejected
            logger.info("Computing %s here: its ticket is for another prompt", key_of(request))
        if fits and self._is_new(ticket):
            self._holders[ticket] = request.request_id
            self._order(Expect(ticket))

    def offer(self, request_id: str) -> int | None:
        """How many leading tokens it can receive, or `None` while it should wait for the holder."""
        claim = self._claims.get(request_id)
        if claim is None or not claim.fits or claim.ticket not in self._holders:
            return 0
        return claim.ticket.tokens if self._holders[claim.ticket] == request_id else None

    def admit(self, request_id: str, blocks: Sequence[Sequence[int]], lacking: int) -> bool:
        """Return whether the `lacking` tokens come from prefill."""
        if not (tokens := self.offer(request_id)):
            return False
        claim = self._claims[request_id]
        if lacking:
            claim.receiving, pages = True, layout.tables_of(self._caches, blocks)
            self._order(Receive(request_id, claim.ticket, pages, tokens - lacking))
        else:
            self.finish(request_id)
        return claim.receiving

    def loaded(self, request_id: str, *, failed: bool) -> None:
        if (claim := self._claims.get(request_id)) and claim.receiving:
            self.finish(request_id, received=not failed)

    def finish(self, request_id: str, *, received: bool = False) -> None:
        """Decline a ticket that nobody here will use. A failed receive may not have reached it."""
        if (claim := self._claims.pop(request_id, None)) is None:
            return
        if self._holders.get(ticket := claim.ticket) == request_id or self._is_new(ticket):
            self._holders.pop(ticket, None)
            self._spent[ticket] = None
            if len(self._spent) > _REMEMBERED:
                self._spent.popitem(last=False)
            if not received:
                self._order(Decline(ticket, _DECLINE_WITHIN))

    def _is_new(self, ticket: akv.Ticket) -> bool:
        return ticket not in self._holders and ticket not in self._spent
