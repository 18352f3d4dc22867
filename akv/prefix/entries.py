"""The bytes of an entry: a header and a payload. `docs/stores.md` specifies them."""

import struct

import xxhash

VERSION = 1  # it is part of every name, so releases never meet each other's entries by accident

_MAGIC = b"akve"
_HEADER = struct.Struct("<4sIQ16s")
HEADER_BYTES = _HEADER.size


class DamagedError(Exception):
    """An entry is not what was written under its name."""


def seal(entry: memoryview, name: str) -> None:
    """Write the header of an entry whose payload is in place."""
    _HEADER.pack_into(entry, 0, _MAGIC, VERSION, len(entry) - HEADER_BYTES, _checksum(entry, name))


def check(entry: memoryview, size: int, name: str) -> None:
    """Raise unless a value of `size` bytes, read into `entry`, is whole and is that of `name`."""
    magic, version, length, checksum = _HEADER.unpack_from(entry)
    if size < HEADER_BYTES or (magic, version) != (_MAGIC, VERSION):
        raise DamagedError("it does not start as an entry does")
    if not size == len(entry) == HEADER_BYTES + length:
        raise DamagedError(
            f"it has {size} bytes and says {HEADER_BYTES + length}, not {len(entry)}"
        )
    if checksum != _checksum(entry, name):
        raise DamagedError("its checksum is wrong")


def _checksum(entry: memoryview, name: str) -> bytes:
    """It covers the name, so that a value under another's name does not pass."""
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(entry[HEADER_BYTES:])
    return checksum.digest()
