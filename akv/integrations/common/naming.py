"""Naming what a request's pages hold, in tickets and in stores."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import akv

_KEY_CHARACTERS = 200  # a client chooses most of a request's id, and so its length


def digest_of_data(value: Any) -> str:
    """Hash JSON-like data, such as a model's configuration."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


@dataclass(frozen=True)
class Weights:
    """The weights that a running engine has now. Its scope names only those that it started with.

    Attributes:
        digest: A hash of the weights as its ranks hold them, or "" if they are those of the scope.
            It is equal only between engines that split the model in the same way.
        version: What the operator calls these weights, or "". It lets engines that are split in
            different ways agree. Stores ignore it, because the next training run may reuse it.
    """

    digest: str = ""
    version: str = ""


@dataclass(frozen=True)
class Content:
    """Everything about one request that decides what its pages hold.

    Attributes:
        key: The request's id, for logs. It is no part of a name.
        tokens: The token ids.
        salt: What keeps tenants apart, as JSON-like data, if there is any.
        adapter: What identifies the LoRA adapter, as JSON-like data, if there is one.
        media: What identifies each multimodal input, by the position of its first token.
        lasting: Whether the names of the adapter and the media always mean the same bytes. A file's
            path does not, so a request that is identified by a path must bypass the stores.
    """

    key: str
    tokens: Sequence[int]
    salt: Any = None
    adapter: Any = None
    media: Mapping[int, Any] = field(default_factory=dict)
    lasting: bool = True

    def prompt(self, weights: Weights) -> akv.Prompt | None:
        """Name the pages for the stores, or return `None` if they must not be stored."""
        if not self.lasting:
            return None
        return self._prompt([self.salt, weights.digest] if weights.digest else self.salt)

    def digests(self, stops: Iterable[int]) -> list[str]:
        """Hash the first `stop` tokens with all that they depend on, for each rising stop."""
        whole = self._prompt(self.salt).digests(stops)
        return [hashlib.sha256(each).hexdigest()[:32] for each in whole]

    def digest(self, tokens: int) -> str:
        """Hash the first `tokens` with all that they depend on."""
        return self.digests([tokens])[0]

    def _prompt(self, salt: Any) -> akv.Prompt:
        return akv.Prompt(
            self.tokens,
            salt=digest_of_data(salt) if salt else "",
            adapter=digest_of_data(self.adapter) if self.adapter else None,
            media={position: digest_of_data(name) for position, name in self.media.items()},
            key=_key(self.key),
        )


def ticket_for(
    key: str, sources: Sequence[str], tokens: int, digests: Sequence[str], weights: Weights
) -> akv.Ticket:
    """Make a unique ticket, for a receiver whose prompt has any of `digests`.

    The source refuses a ticket whose content tag differs from its own. So a client that carries the
    ticket cannot change what it says of the prompt or of the weights.
    """
    tag = f"{'/'.join(digests)} {_short(weights.digest)} {_short(weights.version)}"
    unique = f"{_key(key)}-{secrets.token_hex(8)}"
    return akv.Ticket(unique, source=tuple(sources), tokens=tokens, content=tag)


def fits_prompt(ticket: akv.Ticket, digest: str) -> bool:
    """Whether a ticket from `ticket_for` was made with this digest of a request's content."""
    return digest in ticket.content.split(" ")[0].split("/")


def fits_weights(ticket: akv.Ticket, weights: Weights) -> bool:
    """Whether a ticket from `ticket_for` is for pages that these weights computed."""
    match ticket.content.split(" "):
        case [_, digest, version]:
            return digest == _short(weights.digest) or "" != version == _short(weights.version)
    return False


def _short(name: str) -> str:
    return name and digest_of_data(name)[:32]


def _key(key: str) -> str:
    return key[-_KEY_CHARACTERS:].encode(errors="backslashreplace").decode()[-_KEY_CHARACTERS:]
