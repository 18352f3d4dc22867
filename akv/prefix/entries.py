"""The bytes of an entry: a header and a payload. `docs/stores.md` specifies them."""

import struct

import xxhash

VERSION = 1  # it is part of every name, so releases never meet each other's entries by accident

_MAGIC = b"akve"
_HEADER = struct.Struct("<4sIQ16s")
HEADER_BYTES = _HEADER.size
_NAME_BYTES = 66
HEADROOM = _NAME_BYTES - HEADER_BYTES
"""How many bytes before an entry `check` overwrites."""


class DamagedError(Exception):
    """An entry is not what was written under its name."""


def seal(entry: memoryview, name: str) -> None:
    """Write the header of an entry whose payload is in place.

    The checksum covers the name, so that a value under another's name does not pass.
    """
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(entry[HEADER_BYTES:])  # this releases the GIL, as a publish is in no hurry
    _HEADER.pack_into(entry, 0, _MAGIC, VERSION, len(entry) - HEADER_BYTES, checksum.digest())


def check(room: memoryview, size: int, name: str) -> None:
    """Raise unless a value of `size` bytes is whole and is that of `name`.

    It has been read into `room`, after `HEADROOM` bytes.
    """
    header, expected = bytes(room[HEADROOM:_NAME_BYTES]), len(room) - HEADROOM
    magic, version, length, checksum = _HEADER.unpack(header)
    if size < HEADER_BYTES or (magic, version) != (_MAGIC, VERSION):
        raise DamagedError("it does not start as an entry does")
    if not size == expected == HEADER_BYTES + length:
        raise DamagedError(f"it has {size} bytes and says {HEADER_BYTES + length}, not {expected}")
    # xxhash keeps the GIL only for a single buffer, so the name goes right before the payload.
    room[:_NAME_BYTES] = name.encode()
    actual = xxhash.xxh3_128_digest(room)
    room[HEADROOM:_NAME_BYTES] = header
    if checksum != actual:
        raise DamagedError("its checksum is wrong")
