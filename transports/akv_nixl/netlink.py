"""Reading the kernel's tables of links and routes through netlink.

Netlink shows the tables of this network namespace. /sys may belong to another namespace, and /proc
has only the main routing table.
"""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

_MESSAGE, _ATTRIBUTE = struct.Struct("IHH8x"), struct.Struct("HH")
_LINK, _ROUTE = struct.Struct("B3xiI4x"), struct.Struct("BB2xB7x")
_GET_LINK, _GET_ROUTE, _DUMP, _ERROR, _DONE = 18, 26, 0x301, 2, 3
_NAME, _LOWER, _LINK_INFO, _CARRIER_CHANGES, _KIND = 3, 5, 18, 35, 1
_DESTINATION, _INTERFACE, _GATEWAY, _METRIC, _MAIN_TABLE = 1, 4, 5, 6, 254
_TYPE_BITS = 0x3FFF


class KernelLink(NamedTuple):
    """An interface. It is `stacked` if it is one end of a pair, or lies on top of another."""

    number: int
    flags: int
    kind: str
    stacked: bool
    carrier_changes: int


class KernelRoute(NamedTuple):
    interface: int
    destination: IPv4Network | IPv6Network
    in_main_table: bool
    has_gateway: bool
    metric: int


def links() -> dict[str, KernelLink]:
    return {
        _text(facts[_NAME]): KernelLink(
            number,
            flags,
            kind=_text(_attributes(facts.get(_LINK_INFO, b"")).get(_KIND, b"")),
            stacked=_LOWER in facts,
            carrier_changes=_number(facts.get(_CARRIER_CHANGES, b"")),
        )
        for (_, number, flags), facts in _dump(_GET_LINK, _LINK, socket.AF_UNSPEC)
    }


def routes(version: int) -> Iterator[KernelRoute]:
    """Yield the routes that UCX reads: those of any table that name exactly one interface."""
    wanted, network = (
        (socket.AF_INET6, IPv6Network) if version == 6 else (socket.AF_INET, IPv4Network)
    )
    for (family, length, table), facts in _dump(_GET_ROUTE, _ROUTE, wanted):
        if family == wanted and _INTERFACE in facts:  # a kernel without IPv6 sends the others
            yield KernelRoute(
                _number(facts[_INTERFACE]),
                network((facts.get(_DESTINATION, 0), length), strict=False),
                in_main_table=table == _MAIN_TABLE,
                has_gateway=_GATEWAY in facts,
                metric=_number(facts.get(_METRIC, b"")),
            )


def _dump(
    request: int, header: struct.Struct, family: int
) -> Iterator[tuple[tuple[int, ...], dict[int, bytes]]]:
    """Yield each row's header and attributes."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(
            _MESSAGE.pack(_MESSAGE.size + header.size, request, _DUMP) + header.pack(family, 0, 0)
        )
        while True:
            for kind, row in _records(kernel.recv(1 << 16), _MESSAGE):
                if kind in (_ERROR, _DONE):
                    if code := -int.from_bytes(row[:4], sys.byteorder, signed=True):
                        raise OSError(code, os.strerror(code))
                    return
                yield header.unpack_from(row), _attributes(row[header.size :])


def _attributes(data: bytes) -> dict[int, bytes]:
    return {kind & _TYPE_BITS: value for kind, value in _records(data, _ATTRIBUTE)}


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yield each record's type and body. A record starts with its length, and is 4-byte aligned."""
    start = 0
    while start < len(data):
        length, kind, *_ = header.unpack_from(data, start)
        yield kind, data[start + header.size : start + length]
        start += length + -length % 4


def _text(value: bytes) -> str:
    return os.fsdecode(value.rstrip(b"\0"))


def _number(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)
