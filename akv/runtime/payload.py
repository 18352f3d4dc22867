"""The auxiliary payload as bytes. No payload is no bytes."""

from typing import Any

import msgspec

from akv.errors import PayloadError
from akv.protocol.messages import MAX_AUX_BYTES


def encode(aux: object) -> bytes:
    if aux is None:
        return b""
    try:
        data = msgspec.msgpack.encode(aux)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise PayloadError(f"aux must be a value that msgspec can encode: {error}") from None
    if len(data) > MAX_AUX_BYTES:
        raise PayloadError(f"aux is oversized: {len(data)} bytes, and the limit is {MAX_AUX_BYTES}")
    decode(data)  # some values encode and do not decode, such as a mapping with structs as keys
    return data


def decode(data: bytes | None) -> Any:
    try:
        return msgspec.msgpack.decode(data) if data else None
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise PayloadError(f"aux must be a value that msgspec can decode: {error}") from None
