"""A request's tokens, and everything else about it that decides what its cache holds."""

import array
import enum
import hashlib
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from akv.errors import ConfigError
from akv.ticket import MAX_TEXT, is_count


class _Unnamed(enum.Enum):
    UNNAMED = enum.auto()

    def __repr__(self) -> str:
        return "akv.UNNAMED"


UNNAMED = _Unnamed.UNNAMED
"""An adapter or an input that has no digest. A prompt with one bypasses the stores."""

Name = str | Literal[_Unnamed.UNNAMED]


class Prompt:
    """What names a request's pages in a store. Equal prefixes of equal prompts have equal names.

    Args:
        tokens: The token ids. They are copied.
        salt: Keeps tenants apart: only prompts with the same salt share entries.
        adapter: A digest or an exact version of the request's LoRA adapter, if it has one.
        media: A digest of each multimodal input, by the position of its first token.
        key: The request's id, for logs and tickets. It is no part of a name.

    Raises:
        ConfigError: An argument has the wrong type, or a name is empty.
    """

    def __init__(
        self,
        tokens: Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor,
        *,
        salt: str = "",
        adapter: Name | None = None,
        media: Mapping[int, Name] | None = None,
        key: str = "prefix",
    ) -> None:
        self._ids = _ids(tokens)
        if not isinstance(media := {} if media is None else media, Mapping):
            raise ConfigError(f"media must map positions to digests, not {reprlib.repr(media)}")
        for position in media:
            if not is_count(position) or position >= len(self):
                raise ConfigError(f"media at {position!r} is outside the {len(self)} tokens")
        names = [("a media digest", name) for name in media.values()]
        names += [] if adapter is None else [("adapter", adapter)]
        for what, name in names:
            if name is not UNNAMED:
                _check_text(what, name, 1)
        _check_text("salt", salt, 0)
        _check_text("key", key, 1)
        self.key = str(key)
        self.named = all(name is not UNNAMED for _, name in names)
        self._owner = str(salt), None if adapter is None else str(adapter)
        self._media = sorted((int(position), str(name)) for position, name in media.items())

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"<akv.Prompt {self.key!r} of {len(self)} tokens>"

    def fingerprint(self, tokens: int) -> str:
        """Tell apart the first `tokens` of two prompts, quickly. It is not for naming entries."""
        media = [each for each in self._media if each[0] < tokens]
        rest = hashlib.sha256(msgspec.msgpack.encode((self._owner, media)))
        return rest.hexdigest()[:32] + xxhash.xxh3_128_hexdigest(self._ids[:tokens].data)

    def page_names(self, page_tokens: int, lookahead: int = 0) -> list[bytes]:
        """Return the names that `StoreEvent`s give to this prompt's complete pages, in order.

        Args:
            page_tokens: How many tokens a page of the group spans.
            lookahead: That of the worker's `Cache`.
        """
        if not is_count(page_tokens) or not page_tokens or not is_count(lookahead):
            raise ConfigError(
                f"page_tokens must be an integer of at least 1, and lookahead one of at least 0: "
                f"got {page_tokens!r} and {lookahead!r}"
            )
        stops = range(page_tokens + lookahead, len(self) + 1, page_tokens) if self.named else ()
        return list(map(page_name, self.digests(stops)))

    def digests(self, stops: Iterable[int]) -> Iterator[bytes]:
        """Return the digest of the first `stop` tokens, for each of `stops`. They must rise."""
        ids, media = hashlib.sha256(), hashlib.sha256(msgspec.msgpack.encode(self._owner))
        waiting, start, owner, data = self._media[::-1], 0, media.digest(), self._ids.data
        for stop in stops:
            ids.update(data[start:stop])
            while waiting and waiting[-1][0] < stop:
                media.update(msgspec.msgpack.encode(waiting.pop()))
                owner = media.digest()
            yield owner + ids.digest()
            start = stop


def page_name(digest: bytes) -> bytes:
    """Hash one of `Prompt.digests` again, since its second half does not depend on the salt."""
    return hashlib.sha256(digest).digest()


def _ids(tokens: Any) -> NDArray[np.int64]:
    if isinstance(tokens, list | tuple) and tokens and type(tokens[0]) is int:
        with suppress(TypeError, OverflowError):  # five times as fast as NumPy, if none is negative
            return np.frombuffer(array.array("Q", tokens), np.int64).astype("<i8", copy=False)
    try:
        if isinstance(tokens, range):
            tokens = np.arange(tokens.start, tokens.stop, tokens.step)
        ids = np.asarray(tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"tokens must be a flat sequence of token ids: {error}") from None
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ConfigError(
            f"tokens must be a flat sequence of token ids, not {reprlib.repr(tokens)}"
        )
    return ids.astype("<i8")


def _check_text(what: str, text: object, least: int) -> None:
    if not isinstance(text, str) or not least <= len(text) <= MAX_TEXT:
        raise ConfigError(f"{what} must be a string of {least} to {MAX_TEXT} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ConfigError(f"{what} is not valid Unicode: {error.reason}") from None
