"""Encoding a send's `aux` value. `None` is encoded as no bytes at all."""

import mmap
from typing import Any, cast

import msgspec

from akv.errors import PayloadError
from akv.protocol.messages import MAX_AUX_BYTES

_MAPPED_FROM = 128 << 10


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
    return data if len(data) < _MAPPED_FROM else _mapped(data)


def _mapped(data: bytes) -> bytes:
    """Copy a large payload to memory of its own, which goes back to the kernel with its send.

    `malloc` would keep those of a whole burst, and give them back in one long call.
    """
    memory = mmap.mmap(-1, len(data), mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    memory.write(data)
    return cast(bytes, memoryview(memory))  # which is encoded as bytes are


def decode(data: bytes | None) -> Any:
    try:
        return msgspec.msgpack.decode(data) if data else None
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise PayloadError(f"aux must be a value that msgspec can decode: {error}") from None
