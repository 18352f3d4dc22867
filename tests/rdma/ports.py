"""This host's RDMA ports. They are read from /sys here, so that no test takes akv's word for it."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_LARGEST_PACKET = 4096  # the most data that one RDMA packet holds


class Port(NamedTuple):
    """An active port.

    Attributes:
        name: What UCX calls it, such as "rxe0:1".
        interface: Its network interface. A port on InfiniBand has none.
        address: The IPv4 address of that interface or, failing that, the host's usual one.
    """

    name: str
    interface: str | None
    address: str | None
    folder: Path

    def received_bytes(self):
        """How much it has received. For Soft-RoCE, which counts packets, this is an upper bound."""
        if (words := self.folder / "counters/port_rcv_data").exists():
            return 4 * int(words.read_text())
        if (packets := self.folder / "hw_counters/rcvd_pkts").exists():
            return _LARGEST_PACKET * int(packets.read_text())
        raise LookupError(f"{self.name} has no counter that these tests know, in {self.folder}")


def active_ports():
    """List those that this process can open. A container's /sys also shows its host's others."""
    found = []
    for node in Path("/dev/infiniband").glob("uverbs*"):
        device = Path("/sys/class/infiniband_verbs", node.name, "ibdev").read_text().strip()
        for folder in Path("/sys/class/infiniband", device, "ports").iterdir():
            if (folder / "state").read_text().split()[-1] == "ACTIVE":
                interface = _interface_of(folder)
                address = _address_of(interface) or _usual_address()
                found.append(Port(f"{device}:{folder.name}", interface, address, folder))
    return sorted(found)


def _interface_of(folder):
    with suppress(OSError):
        return (folder / "gid_attrs/ndevs/0").read_text().strip()
    return None


def _address_of(interface):
    entries = psutil.net_if_addrs().get(interface, [])
    return next((each.address for each in entries if each.family == socket.AF_INET), None)


def _usual_address():
    """That of the interface with the widest route, which is the default route if there is one."""
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    routes.sort(key=lambda route: (int(route[7], 16).bit_count(), int(route[6])))  # mask, metric
    return next(filter(None, (_address_of(route[0]) for route in routes)), None)
