"""How a ticket travels in `kv_transfer_params`, from prefill to decode and back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

import akv
from akv.integrations.common import Content, digest_of_data, fits_prompt

_MOST_PREFIXES, _LEAST_STEP = 64, 64

NOTHING = {"do_remote_prefill": False, "do_remote_decode": False}
"""The parameters of a prefill that has nothing to offer, with which decode computes the prompt."""


class _Params(msgspec.Struct):
    akv_ticket: dict[str, Any]
    akv_prefixes: Annotated[list[str], msgspec.Meta(max_length=_MOST_PREFIXES)] = []


@dataclass(frozen=True)
class Offer:
    """A ticket, with the hashes of some prefixes of its tokens if a receiver may take just one.

    The next turn's prompt has been through a chat template and a tokenizer again, so it may share
    only a part of what decode holds. The ticket's tag covers the list, so a client cannot alter it.
    """

    ticket: akv.Ticket
    prefixes: list[str]

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> "Offer":
        """Raise `AkvError` if the parameters have no ticket, or a malformed one."""
        try:
            given = msgspec.convert(params, _Params)
        except msgspec.ValidationError as error:
            raise akv.TicketError(f"malformed kv_transfer_params: {error}") from None
        return cls(akv.Ticket.from_dict(given.akv_ticket), given.akv_prefixes)

    def to_params(self, request_id: str, engine: str, blocks: Sequence[Any]) -> dict[str, Any]:
        address = self.ticket.source[0].partition("#")[0]
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        return {
            "akv_ticket": self.ticket.to_dict(),
            **({"akv_prefixes": self.prefixes} if self.prefixes else {}),
            # Routers read these. akv does not.
            "remote_engine_id": engine,
            "remote_request_id": request_id,
            "remote_block_ids": blocks,
            "remote_host": host,
            "remote_port": int(port),
            "remote_num_tokens": self.ticket.tokens,
        }

    def shared_with(self, content: Content) -> int:
        """Return how many leading tokens a request could take. It must compute its last one."""
        ticket, most = self.ticket, len(content.tokens) - 1
        if not self.prefixes:
            fits = ticket.tokens <= most and fits_prompt(ticket, content.digest(ticket.tokens))
            return ticket.tokens if fits else 0
        if not fits_prompt(ticket, digest_of_data(self.prefixes)):
            return 0
        stops = [stop for stop in _stops(ticket.tokens) if stop <= most]
        pairs = zip(stops, content.digests(stops), self.prefixes, strict=False)
        return max((stop for stop, own, offered in pairs if own == offered), default=0)

    def has_media_for(self, content: Content) -> bool:
        """Whether the ticket is for this prompt, plus multimodal inputs that only prefill got.

        A decode engine with no encoder gets only their placeholders, and cannot compute those.
        """
        tokens = self.ticket.tokens
        if content.media or not 0 < tokens < len(content.tokens):
            return False
        return fits_prompt(self.ticket, _without_media(content, tokens))


def digests_of(content: Content, tokens: int) -> list[str]:
    """Return the digests for a ticket that a receiver must take whole."""
    return [content.digest(tokens), *([_without_media(content, tokens)] if content.media else [])]


def with_drafter(content: Content, tokens: int, drafter: str) -> str:
    """Return a digest which says that the blocks also hold what `drafter` makes of these tokens."""
    return digest_of_data([drafter, content.digest(tokens)])[:32]


def prefixes_of(content: Content, tokens: int) -> tuple[list[str], list[str]]:
    """Return the digests for a ticket of which a receiver may take a part, and its `prefixes`."""
    prefixes = content.digests(_stops(tokens))
    return [digest_of_data(prefixes)], prefixes


def _without_media(content: Content, tokens: int) -> str:
    return digest_of_data(["without media", replace(content, media={}).digest(tokens)])[:32]


def _stops(tokens: int) -> list[int]:
    step = max(_LEAST_STEP, -(-tokens // _MOST_PREFIXES))
    return [*range(step, tokens, step), tokens]
