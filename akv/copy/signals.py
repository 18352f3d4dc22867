"""What the two copy engines of a connection tell each other, in order, on its socket."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

MOST_CHUNKS = 64
"""In one slot."""

_Count = Annotated[int, Meta(ge=0, le=2**62)]


class Chunk(NamedTuple):
    """`size` bytes of a grant from the position `start`. In a slot, they lie at `offset`."""

    grant: _Count
    start: _Count
    size: _Count
    offset: _Count


class Filled(Struct, array_like=True):
    """Sender: these chunks have landed, in this slot or in place. The probe has none."""

    chunks: Annotated[list[Chunk], Meta(max_length=MOST_CHUNKS)]
    loan: _Count = 0
    slot: _Count | None = None


class Free(Struct, array_like=True):
    """Receiver: you may fill this slot again, for as long as this loan lasts."""

    loan: _Count
    slot: _Count


encode = msgspec.msgpack.encode
decode_filled = msgspec.msgpack.Decoder(Filled).decode
decode_free = msgspec.msgpack.Decoder(Free).decode
