"""Which RDMA ports are nearest to a GPU, and how many of them one write can keep busy.

UCX weighs the PCIe distance of a connection's lanes for each write. But it makes those lanes by
pairing this host's first port with the peer's first, the second with the second, and so on. Between
GPUs at different places, every lane is then far from one of the two. An agent that has only its
GPU's ports connects them to the peer's own.
"""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

from akv_nixl import network
from akv_nixl.cuda_driver import call
from akv_nixl.network import Port

NIXL_RAILS = 2  # its own limit, which also lets a write use two queue pairs of one port

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def place_of(gpu: int) -> Path:
    """Return the folder in /sys of a CUDA device that this thread is using."""
    call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), gpu)
    call("cuDeviceGetPCIBusId", address := ctypes.create_string_buffer(32), len(address), device)
    return _PCI_DEVICES / address.value.decode().lower()


def nearest(gpu: Path, ports: list[Port]) -> list[Port]:
    """Return the ports that share the most PCI bridges with the GPU, or else its NUMA node.

    A port with less than half the best rate is left out, because it belongs to another network. If
    /sys does not show the PCI tree, as in some sandboxes, every port is returned.
    """
    with suppress(OSError, ValueError):
        best = max(map(_gigabits, ports))
        fast = [port for port in ports if 2 * _gigabits(port) >= best]
        ranks = [_nearness(gpu, _folder(port).parent.parent / "device") for port in fast]
        return [port for port, rank in zip(fast, ranks, strict=True) if rank == max(ranks)]
    return ports


def rails(gpu: Path, ports: list[Port]) -> int:
    """Return how many of the ports fit into the GPU's PCIe link. More would only share it."""
    with suppress(OSError, ValueError, ZeroDivisionError):
        link = _number(gpu / "max_link_speed") * _number(gpu / "max_link_width")
        return max(NIXL_RAILS, min(len(ports), int(link // max(map(_gigabits, ports)))))
    return NIXL_RAILS


def _nearness(gpu: Path, card: Path) -> tuple[int, bool]:
    shared = Path(os.path.commonpath([gpu.resolve(strict=True), card.resolve()]))
    card_node = card / "numa_node"  # a software device has none
    same_node = card_node.exists() and _number(card_node) == _number(gpu / "numa_node")
    return len(shared.parts), same_node


def _folder(port: Port) -> Path:
    card, _, number = port.name.partition(":")
    return network.RDMA_DEVICES / card / "ports" / number


def _gigabits(port: Port) -> float:
    return _number(_folder(port) / "rate")


def _number(file: Path) -> float:
    """Read the number with which a file such as "400 Gb/sec (4X NDR)" begins."""
    return float(file.read_text().partition(" ")[0])
