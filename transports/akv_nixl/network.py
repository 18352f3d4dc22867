"""What the kernel says of this host's interfaces, routes and RDMA ports."""

import os
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

import psutil

from akv_nixl import netlink

Address = IPv4Address | IPv6Address

_INTERFACES, RDMA_DEVICES = Path("/sys/class/net"), Path("/sys/class/infiniband")
_VERBS, _VERBS_NODES = Path("/sys/class/infiniband_verbs"), Path("/dev/infiniband")
_IP = socket.AF_INET, socket.AF_INET6
_BROADCAST, _LOOPBACK, _RUNNING, _NO_ARP = 0x2, 0x8, 0x40, 0x80


class Interface(NamedTuple):
    """A network interface that has an address.

    Attributes:
        addresses: With those of its aliases.
        usable: The address that UCX takes for each IP version. No setting chooses another.
        is_link: Packets can leave by it, as they cannot by a loopback or dummy device.
        in_sysfs: /sys lists its name, without which UCX does not see it.
    """

    name: str
    number: int
    addresses: list[Address]
    usable: dict[int, Address]
    running: bool
    is_link: bool
    is_bridge: bool
    in_sysfs: bool
    carrier_changes: int


class Port(NamedTuple):
    """An RDMA port that is active, and its addresses on InfiniBand and on Ethernet."""

    name: str
    lid: str
    addresses: list[Address]


def parse_address(text: str) -> Address:
    address = ip_address(text.partition("%")[0])
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def interfaces(holding: Address) -> dict[str, Interface]:
    """Return the interfaces that have the address `holding`, or any that is not link-local.

    That leaves out the hundreds of interfaces that a host may have for its containers.
    """
    found: dict[str, Interface] = {}
    links = netlink.links()
    for label, entries in psutil.net_if_addrs().items():
        name = label.partition(":")[0]  # an alias has a label such as eth0:1
        for address in (parse_address(each.address) for each in entries if each.family in _IP):
            if name in links and (address == holding or not address.is_link_local):
                interface = found[name] = found.get(name) or _interface(name, links[name])
                interface.addresses.append(address)
                if label == name and not address.is_link_local:
                    interface.usable.setdefault(address.version, address)
    return found


def _interface(name: str, link: netlink.KernelLink) -> Interface:
    is_dummy = not link.stacked and link.flags & _BROADCAST and link.flags & _NO_ARP
    return Interface(
        name,
        link.number,
        addresses=[],
        usable={},
        running=bool(link.flags & _RUNNING),
        is_link=not (link.flags & _LOOPBACK or is_dummy),
        is_bridge=link.kind == "bridge",
        in_sysfs=(_INTERFACES / name).is_symlink(),
        carrier_changes=link.carrier_changes,
    )


def interfaces_toward(peer: Address) -> list[str]:
    """Return the interfaces from which UCX will connect to `peer`, the kernel's choice first.

    They are those with the longest route to `peer` in any table. For an address of this host, that
    is the interface that has the address.
    """
    names = dict(socket.if_nameindex())
    found = [each for each in netlink.routes(peer.version) if peer in each.destination]
    longest = max((each.destination.prefixlen for each in found), default=0)
    return [
        names[each.interface]
        for each in sorted(found, key=lambda each: (not each.in_main_table, each.metric))
        if each.destination.prefixlen == longest and each.interface in names
    ]


def rdma_cards() -> list[str]:
    """Return all of the host's RDMA devices. A container sees even those that it cannot open."""
    return _names_in(RDMA_DEVICES)


def rdma_cards_given() -> list[str]:
    """Return the RDMA devices that this process may open."""
    cards = []
    for node in _names_in(_VERBS_NODES):
        if os.access(_VERBS_NODES / node, os.R_OK | os.W_OK):
            with suppress(FileNotFoundError):  # it is another kind of node, or has just gone
                cards.append(_read(_VERBS / node / "ibdev"))
    return cards


def rdma_ports(known: dict[str, Interface]) -> list[Port]:
    """Return the active ports that this process can open."""
    ports = []
    for device in rdma_cards_given():
        with suppress(FileNotFoundError):  # it has just gone
            for number in _names_in(RDMA_DEVICES / device / "ports"):
                folder = RDMA_DEVICES / device / "ports" / number
                if _read(folder / "state").endswith(": ACTIVE"):
                    ethernet = known.get(_ethernet_of(folder))
                    addresses = ethernet.addresses if ethernet else []
                    ports.append(Port(f"{device}:{number}", _read(folder / "lid"), addresses))
    return ports


def device_names() -> set[str]:
    """Return every name that `NET_DEVICES` may have, whether or not its device is up."""
    rdma = rdma_cards()
    ports = (f"{each}:{port}" for each in rdma for port in _names_in(RDMA_DEVICES / each / "ports"))
    return {*(name for _, name in socket.if_nameindex()), *rdma, *ports}


def _names_in(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.exists() else []


def _ethernet_of(port: Path) -> str:
    try:
        return _read(port / "gid_attrs/ndevs/0")
    except OSError:  # only RoCE has one
        return ""


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes()).strip()
