"""Encoding packets, and choosing a version of the protocol.

A packet is `akv`, a version byte, and then MessagePack. A receiver greets in the newest version
that it speaks. A sender that does not speak that version answers with its own `Versions`, and is
greeted again in the newest that both speak. No later version may change that answer, or the first
four bytes of a packet.
"""

from typing import NamedTuple

import msgspec

from akv.errors import ProtocolError
from akv.protocol.messages import Packet

MAX_PACKET_BYTES = 16 << 20

_MAGIC = b"akv"
_HEADER_BYTES = len(_MAGIC) + 1
_encoder = msgspec.msgpack.Encoder()
_decoder: msgspec.msgpack.Decoder[Packet] = msgspec.msgpack.Decoder(Packet)


class Versions(NamedTuple):
    """The versions that a release speaks."""

    newest: int
    oldest: int

    def speaks(self, version: int) -> bool:
        return self.oldest <= version <= self.newest

    def agree(self, theirs: "Versions") -> int | None:
        """Return the newest version that both speak, if there is one."""
        version = min(self.newest, theirs.newest)
        return version if self.speaks(version) and theirs.speaks(version) else None

    def refusal(self, theirs: "Versions") -> str:
        """Say what to do about a peer with which no version is shared."""
        older = "the peer" if theirs.newest < self.oldest else "this worker"
        return (
            f"the peer speaks protocol {theirs}, and this worker {self}: upgrade akv on {older}, "
            "and until then pair each worker only with others of its own release"
        )

    def __str__(self) -> str:
        one = self.oldest == self.newest
        return f"version {self.newest}" if one else f"versions {self.oldest} to {self.newest}"


VERSIONS = Versions(newest=2, oldest=2)


def encode(packet: Packet, version: int) -> bytes:
    return b"%b%c%b" % (_MAGIC, version, _encoder.encode(packet))


def encode_versions(versions: Versions) -> bytes:
    return _MAGIC + bytes(versions)


def version_of(data: bytes) -> int:
    if len(data) < _HEADER_BYTES or not data.startswith(_MAGIC):
        raise ProtocolError("not an akv packet")
    return data[len(_MAGIC)]


def decode_versions(data: bytes) -> Versions | None:
    """Decode a sender's list of versions, if `data` is one. Version 1 sends no `oldest`."""
    newest = version_of(data)
    return Versions(newest, data[-1]) if len(data) <= _HEADER_BYTES + 1 else None


def decode(data: bytes) -> Packet:
    """Decode a packet of a version that we speak. Fields that we do not know are skipped."""
    try:
        return _decoder.decode(memoryview(data)[_HEADER_BYTES:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed packet: {error}") from None
