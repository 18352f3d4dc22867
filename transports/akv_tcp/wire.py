"""What crosses a connection.

The writer sends `MAGIC` and an inlet's token. Each write is then a `HEADER`, a table of all its
destinations and all its lengths, and its bytes. The token and each write get a `Verdict`, in order.
"""

import struct
from enum import IntEnum
from typing import Annotated

import msgspec
import numpy as np

MAGIC = b"akv-tcp1"
TOKEN_BYTES = 16
HEADER = struct.Struct("<QQ")  # the grant, and how many ranges
TABLE = np.dtype("<i8")


class Card(msgspec.Struct, frozen=True, array_like=True):
    """An inlet's metadata. It names no host, so it cannot send a writer elsewhere."""

    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    token: Annotated[bytes, msgspec.Meta(min_length=TOKEN_BYTES, max_length=TOKEN_BYTES)]


class Verdict(IntEnum):
    """One byte. After any but `OK`, nothing of that write is stored and the connection ends."""

    OK = 0
    NOT_ALLOWED = 1
    NO_SPANS = 2
    WRONG_SIZE = 3
    OUTSIDE_GRANT = 4
    OUTSIDE_REGIONS = 5


REASONS: dict[int, str] = {
    Verdict.NOT_ALLOWED: "its grant is unknown, used or withdrawn",
    Verdict.NO_SPANS: "the receiver could not work out the memory of its grant",
    Verdict.WRONG_SIZE: "it has no ranges, or more ranges or bytes than its grant can hold",
    Verdict.OUTSIDE_GRANT: "a range is empty or lies outside its grant",
    Verdict.OUTSIDE_REGIONS: "a range does not lie within one registered region",
}
