"""What the two copy engines of a connection tell each other, in order, on its socket."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

MOST_CHUNKS = 64
"""The most chunks that share one slot."""

WireInt = Annotated[int, Meta(ge=0, le=2**62)]


class Chunk(NamedTuple):
    """`size` bytes of a grant from the position `start`. In a slot, they lie at `offset`."""

    grant: WireInt
    start: WireInt
    size: WireInt
    offset: WireInt


class Filled(Struct, array_like=True):
    """The sender's signal that chunks have landed, in a slot or in place. A probe has no chunks."""

    chunks: Annotated[list[Chunk], Meta(max_length=MOST_CHUNKS)]
    loan: WireInt = 0
    slot: WireInt | None = None


class Free(Struct, array_like=True):
    """The receiver's signal that the sender may fill a slot again, while this loan lasts."""

    loan: WireInt
    slot: WireInt


encode = msgspec.msgpack.encode
decode_filled = msgspec.msgpack.Decoder(Filled).decode
decode_free = msgspec.msgpack.Decoder(Free).decode
