"""Packets as bytes: `akv`, a version byte, then MessagePack."""

import msgspec

from akv.errors import ProtocolError
from akv.protocol.messages import Packet

VERSION = 2
MAX_PACKET_BYTES = 16 << 20

_MAGIC = b"akv"
HEADER = _MAGIC + bytes([VERSION])
"""Alone, it answers a packet of another version. Every version must keep that meaning."""

_encoder = msgspec.msgpack.Encoder()
_decoder: msgspec.msgpack.Decoder[Packet] = msgspec.msgpack.Decoder(Packet)


class VersionError(ProtocolError):
    def __init__(self, version: int) -> None:
        super().__init__(f"protocol version differs: the peer speaks {version}, and we {VERSION}")


def encode(packet: Packet) -> bytes:
    return HEADER + _encoder.encode(packet)


def decode(data: bytes) -> Packet:
    if len(data) < len(HEADER) or not data.startswith(_MAGIC):
        raise ProtocolError("not an akv packet")
    if not data.startswith(HEADER):
        raise VersionError(data[len(_MAGIC)])
    try:
        return _decoder.decode(memoryview(data)[len(HEADER) :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed packet: {error}") from None
