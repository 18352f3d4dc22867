"""What the kernel says of this host's interfaces, routes and RDMA ports."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from pathlib import Path
from typing import NamedTuple

import psutil

Address = IPv4Address | IPv6Address

_INTERFACES, _RDMA_DEVICES = Path("/sys/class/net"), Path("/sys/class/infiniband")
_VERBS, _VERBS_NODES = Path("/sys/class/infiniband_verbs"), Path("/dev/infiniband")
_IP = socket.AF_INET, socket.AF_INET6
_BROADCAST, _LOOPBACK, _NO_ARP = 0x2, 0x8, 0x80


class Interface(NamedTuple):
    """A network interface that has an address.

    Attributes:
        addresses: With those of its aliases.
        usable: The address that UCX takes for each IP version. No setting chooses another.
        is_link: Packets can leave by it, as they cannot by a loopback or dummy device.
    """

    name: str
    addresses: list[Address]
    usable: dict[int, Address]
    running: bool
    is_link: bool
    is_bridge: bool
    carrier_changes: str


class Route(NamedTuple):
    interface: str
    destination: IPv4Network | IPv6Network
    has_gateway: bool
    metric: int


class Port(NamedTuple):
    """An RDMA port that is active, and its addresses on InfiniBand and on Ethernet."""

    name: str
    lid: str
    addresses: list[Address]


def parse_address(text: str) -> Address:
    address = ip_address(text.partition("%")[0])
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def interfaces(holding: Address) -> dict[str, Interface]:
    """Return those with that address, or with any that is not link-local.

    That leaves out the hundreds that a host may have for its containers.
    """
    found: dict[str, Interface] = {}
    for label, entries in psutil.net_if_addrs().items():
        name = label.partition(":")[0]  # an alias has a label such as eth0:1
        for address in (parse_address(each.address) for each in entries if each.family in _IP):
            if address == holding or not address.is_link_local:
                with suppress(FileNotFoundError):  # it has just gone
                    interface = found[name] = found.get(name) or _interface(name)
                    interface.addresses.append(address)
                    if label == name and not address.is_link_local:
                        interface.usable.setdefault(address.version, address)
    return found


def _interface(name: str) -> Interface:
    folder = _INTERFACES / name
    flags = int(_read(folder / "flags"), 16)
    stands_alone = _read(folder / "iflink") == _read(folder / "ifindex")
    is_dummy = stands_alone and flags & _BROADCAST and flags & _NO_ARP
    return Interface(
        name,
        addresses=[],
        usable={},
        running=_read(folder / "operstate") in ("up", "unknown"),
        is_link=not (flags & _LOOPBACK or is_dummy),
        is_bridge=(folder / "bridge").exists(),
        carrier_changes=_read(folder / "carrier_changes"),
    )


def routes(version: int) -> Iterator[Route]:
    if version == 4:
        for line in _read(Path("/proc/net/route")).splitlines()[1:]:
            name, start, gateway, _, _, _, metric, mask, *_ = line.split()
            network = int(start, 16).to_bytes(4, sys.byteorder), int(mask, 16).bit_count()
            yield Route(name, IPv4Network(network), bool(int(gateway, 16)), int(metric))
    elif (table := Path("/proc/net/ipv6_route")).exists():
        for line in _read(table).splitlines():
            start, length, _, _, gateway, metric, *_, name = line.split()
            destination = IPv6Network((int(start, 16), int(length, 16)))
            yield Route(name, destination, bool(int(gateway, 16)), int(metric, 16))


def rdma_ports(known: dict[str, Interface]) -> list[Port]:
    """A container sees all of its host's devices in /sys, and can open only those it was given."""
    ports = []
    for node in _names_in(_VERBS_NODES):
        with suppress(FileNotFoundError):  # it is another kind of node, or has just gone
            device = _read(_VERBS / node / "ibdev")
            for number in _names_in(_RDMA_DEVICES / device / "ports"):
                folder = _RDMA_DEVICES / device / "ports" / number
                if _read(folder / "state").endswith(": ACTIVE"):
                    ethernet = known.get(_ethernet_of(folder))
                    addresses = ethernet.addresses if ethernet else []
                    ports.append(Port(f"{device}:{number}", _read(folder / "lid"), addresses))
    return ports


def device_names() -> set[str]:
    """Return every name that `NET_DEVICES` may have, whether or not its device is up."""
    rdma = _names_in(_RDMA_DEVICES)
    ports = (
        f"{each}:{port}" for each in rdma for port in _names_in(_RDMA_DEVICES / each / "ports")
    )
    return {*_names_in(_INTERFACES), *rdma, *ports}


def _names_in(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.exists() else []


def _ethernet_of(port: Path) -> str:
    try:
        return _read(port / "gid_attrs/ndevs/0")
    except OSError:  # only RoCE has one
        return ""


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes()).strip()
