"""Choosing an agent's devices: TCP where the runtime listens, and RDMA ports."""

import re
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import NamedTuple

import msgspec

from akv.backends import TransportSpec
from akv_nixl.netlink import KernelRoute, routes
from akv_nixl.network import Address, Interface, Port, interfaces, parse_address, rdma_ports

_MOST_DEVICES = 64  # UCX aborts the process if it is given more
_LOOPBACK = IPv4Address("127.0.0.1")


class TcpDevice(NamedTuple):
    """An interface and an IP version. An agent has only one TCP address on each interface."""

    interface: str
    version: int


class AgentAddresses(msgspec.Struct, frozen=True, array_like=True):
    """Where an agent can be reached. Peers exchange this to choose their devices.

    Attributes:
        tcp: The addresses on which its TCP listens.
        ports: Its RDMA ports.
        home: Its runtime's own address.
        unused: Why it has no ports, if its host has RDMA devices.
    """

    tcp: tuple[str, ...]
    ports: tuple[str, ...]
    home: str
    unused: str = ""

    @property
    def targets(self) -> list[Address]:
        """The addresses that a peer looks up in its routing table to choose an interface."""
        return [parse_address(each) for each in self.tcp or [self.home]]

    def __str__(self) -> str:
        tcp = f"TCP on {', '.join(self.tcp)}" if self.tcp else "no TCP link that is up"
        return f"{tcp} and " + (f"RDMA on {', '.join(self.ports)}" if self.ports else "no RDMA")


@dataclass(frozen=True)
class Devices:
    """The network devices that one agent is given.

    Attributes:
        names: For UCX's `NET_DEVICES`.
        links: The interfaces among them that are up.
        version: The IP version to use, if all the links have one in common.
    """

    names: list[str]
    links: list[Interface]
    version: int | None
    ports: list[Port]

    @property
    def addresses(self) -> dict[TcpDevice, Address]:
        keys = (TcpDevice(link.name, self.version or min(link.usable)) for link in self.links)
        return {key: link.usable[key.version] for key, link in zip(keys, self.links, strict=True)}

    def improve_on(self, earlier: "Devices") -> bool:
        """Whether these devices are a reason to replace an agent that has the `earlier` ones.

        An agent keeps the devices and addresses that it started with, for as long as it lives. A
        link that is down now is no reason, because a new agent would not have that link either.
        """
        changed = self.fingerprint() != earlier.fingerprint()
        return self.ports != earlier.ports or (changed and bool(self.links))

    def fingerprint(self) -> object:
        # The count of carrier changes reveals a link that was down only while UCX looked at it.
        return self.addresses, [link.carrier_changes for link in self.links]


class HomeAddress:
    """The address at which peers reach a runtime, and the interfaces that carry its traffic."""

    def __init__(self, spec: TransportSpec) -> None:
        self._spec, self._settled = spec, spec.loopback
        self.address: Address = _LOOPBACK

    @property
    def versions(self) -> tuple[int, int]:
        """The IP versions, the best first. Loopback prefers IPv4, so 127.0.0.1 and ::1 can meet."""
        return (4, 6) if self.address.version == 4 or self.address.is_loopback else (6, 4)

    def locate(self) -> None:
        """Resolve `listen` and `advertise` to an address, unless that is done. This may block."""
        if self._settled:
            return
        found, advertise = _resolve(self._spec.host), self._spec.advertise
        if (wildcard := found[0]).is_unspecified and advertise:
            try:
                found = _resolve(advertise)
            except socket.gaierror:  # a pod's name may appear only once the pod is ready
                self.address = wildcard
                return
            if not _means_loopback(advertise):  # many a host gives its own name as 127.0.1.1
                found = [each for each in found if not each.is_loopback]
            if wildcard.version == 4:
                found = [each for each in found if each.version == 4] or found
        own = {address for each in interfaces(self.address).values() for address in each.addresses}
        self.address = min(found, key=lambda each: each not in own, default=wildcard)
        self._settled = True

    def interfaces(self, known: dict[str, Interface]) -> list[Interface]:
        """Return the interfaces that carry the runtime's traffic.

        A routed address on `lo` or on a dummy device has none, because each peer may be reached
        through a different interface.
        """
        address = self.address
        if address.is_loopback:
            return [known["lo"]] if "lo" in known else []
        holders = [each for each in known.values() if address in each.addresses]
        if not holders and self._spec.host in ("0.0.0.0", "::"):
            return self._routed_link(known)
        return [each for each in holders if each.is_link]

    def _routed_link(self, known: dict[str, Interface]) -> list[Interface]:
        """Choose a link by the routing table, for an address that is behind NAT or unknown."""

        def rank(route: KernelRoute) -> tuple[int, ...]:
            fit = route.destination.prefixlen if self.address in route.destination else -1
            return fit, route.has_gateway, not links[route.interface].is_bridge, -route.metric

        for version in self.versions:
            links = {
                each.number: each
                for each in known.values()
                if each.is_link and version in each.usable
            }
            main = (route for route in routes(version) if route.in_main_table)
            if found := [route for route in main if route.interface in links]:
                return [links[max(found, key=rank).interface]]
        return []


def _resolve(host: str) -> list[Address]:
    """IPv4 comes first, as it does for the runtime's own sockets."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted((parse_address(str(each[4][0])) for each in found), key=lambda each: each.version)


def _means_loopback(host: str) -> bool:
    with suppress(ValueError):
        return parse_address(host).is_loopback
    return host == "localhost"


def choose(
    home: HomeAddress,
    setting: str,
    versions: Iterable[int],
    prefer: Callable[[list[Port]], list[Port]],
) -> Devices:
    """Choose an agent's devices from those that the host has now.

    Args:
        setting: The user's `NET_DEVICES`. A list of devices stands as it is.
        versions: The IP versions that may be used, the best first.
        prefer: Returns the RDMA ports to use, of those that the setting allows.
    """
    known, named = interfaces(home.address), is_list(setting)
    allowed = allowed_by(setting)
    ports = prefer([port for port in rdma_ports(known) if allowed(port.name)])
    chosen = [each for each in known.values() if allowed(each.name)]
    if not named:
        own = home.interfaces(known)
        others = [each for each in chosen if each.is_link and each.usable and not each.is_bridge]
        chosen = [each for each in own if allowed(each.name)] or (others if own else [])
    running = [each for each in chosen if each.running]
    links = [each for each in running if each.usable and each.in_sysfs]
    if running and not links and not ports:
        problem = (
            "is not in /sys/class/net: mount a sysfs of this network namespace on /sys"
            if running[0].usable
            else "has only link-local or alias addresses: give it an address of its own"
        )
        raise ValueError(
            f"NIXL cannot use {running[0].name}, which {problem}, or pass "
            'transport="tcp" on every worker'
        )
    # Loopback stands in when there is no link, since UCX does not start with no device.
    tcp = [each.name for each in links] or ["lo"]
    names = listed_in(setting) if named else [*tcp, *(port.name for port in ports)][:_MOST_DEVICES]
    common = (each for each in versions if all(each in link.usable for link in links))
    return Devices(names, links, next(common, None) if links else None, ports)


def allowed_by(setting: str) -> Callable[[str], bool]:
    """Return a test of whether a value of `NET_DEVICES` lets an agent have a device."""
    listed, named = listed_in(setting), is_list(setting)
    return lambda name: named == (name in listed or name.partition(":")[0] in listed)


def is_list(setting: str) -> bool:
    return setting != "all" and not setting.startswith("^")


def listed_in(setting: str) -> list[str]:
    """Return the devices that a value of `NET_DEVICES` names, with `mlx5_[0-3]` written out."""
    names = []
    for item in filter(None, setting.removeprefix("^").split(",")):
        if match := re.fullmatch(r"(.*)\[(\d+)-(\d+)\](.*)", item):
            numbers = range(int(match[2]), int(match[3]) + 1)[: _MOST_DEVICES + 1]
            names += [f"{match[1]}{number}{match[4]}" for number in numbers]
        else:
            names.append(item)
    if len(names) > _MOST_DEVICES:
        raise ValueError(f"UCX takes at most {_MOST_DEVICES} devices: got NET_DEVICES={setting!r}")
    return [] if setting == "all" else names
