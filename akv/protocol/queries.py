"""Asking a rank about its memory tier. These messages use its control address, with no session.

A query or its answer may be lost, and neither is repeated. The pages themselves then travel as an
ordinary send, from the rank's address with `/memory` after it.
"""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from akv.errors import ProtocolError
from akv.protocol.messages import Count, Text
from akv.ticket import MAX_SOURCES

HEADER = b"mem\x01"

_M = TypeVar("_M", "MemoryQuery", "MemoryAnswer")


class MemoryQuery(Struct, frozen=True):
    """How many leading tokens of this prompt do you have?

    Attributes:
        caller: The caller's address, which must be among the rank's peers.
        digest: That of the caller's meaning. It must equal the rank's, as must the next two.
        unit: `names` has the name of a page for every so many tokens.
        lookahead: How many tokens past its end name a page.
        key: If the rank has all the tokens, it starts a send of them under this ticket's key.
        timeout: How long that send may take.
        number: The answer repeats it.
    """

    caller: Text
    digest: Text
    unit: Count
    lookahead: Count
    names: bytes
    key: Text | None = None
    timeout: Annotated[float, Meta(ge=0)] = 0.0
    number: Count = 0


class MemoryAnswer(Struct, frozen=True):
    """The rank has so many `tokens`. If it will not serve the caller, `refusal` says why.

    Attributes:
        engine: The same for all ranks of one run of an engine.
        ranks: The addresses of all those ranks.
        rank: The index of the one that answers.
        incarnation: That of the sender which serves its memory tier.
    """

    number: Count
    tokens: Count = 0
    engine: Text = ""
    ranks: Annotated[tuple[Text, ...], Meta(max_length=MAX_SOURCES)] = ()
    rank: Count = 0
    incarnation: Annotated[str, Meta(pattern=r"^[0-9a-f]{0,32}\Z")] = ""
    refusal: Annotated[str, Meta(max_length=4096)] | None = None


def encode(message: MemoryQuery | MemoryAnswer) -> bytes:
    return HEADER + msgspec.msgpack.encode(message)


def decode(data: bytes, kind: type[_M]) -> _M:
    if not data.startswith(HEADER):
        raise ProtocolError("it does not speak as an akv runtime of this version does")
    try:
        return msgspec.msgpack.decode(memoryview(data)[len(HEADER) :], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from None
