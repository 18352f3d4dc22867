"""The usual reasons why RDMA fails, above all in a container."""

import ctypes
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from akv.cli.doctor.finding import Finding
from akv_nixl import topology
from akv_nixl.network import Port, rdma_ports
from akv_nixl.obstacles import memlock_limit, no_port

_SYS = Path("/sys")
# UCX looks for these to see whether a module lets a card reach a GPU's memory.
_PEER_MEMORY = "module/nvidia_peermem", "module/nv_peer_mem", "kernel/mm/memory_peers/nv_mem"
_DMA_BUF_SUPPORTED = 124  # a CUdevice_attribute
_DMA_BUF_FROM = 5, 12  # the first Linux whose verbs take one
# In a `modalias`: an InfiniBand controller, a network controller from Mellanox, or an EFA.
_RDMA_CARD = re.compile(r"bc02sc07|v000015B3.*bc02|v00001D0Fd0000EFA")


def examine(gpus: int) -> Iterator[Finding]:
    if not (ports := rdma_ports({})):
        yield _without_ports()
        return
    yield Finding("RDMA", "ok", f"active ports: {_names(ports)}")
    if limit := memlock_limit():
        yield Finding("memlock", "warning", *limit)
    else:
        yield Finding("memlock", "ok", "no limit applies")
    if gpus:
        yield _gpu_direct(gpus)
        nearest = (topology.nearest(topology.place_of(gpu), ports) for gpu in range(gpus))
        detail = "; ".join(f"GPU {gpu}: {_names(each)}" for gpu, each in enumerate(nearest))
        yield Finding("nearest ports", "ok", detail)


def _without_ports() -> Finding:
    consequence = "so transfers between hosts use TCP"
    if obstacle := no_port():
        return Finding("RDMA", "warning", f"{obstacle.cause}, {consequence}", obstacle.remedy)
    aliases = sorted(_SYS.glob("bus/pci/devices/*/modalias"))
    if cards := [each.parent.name for each in aliases if _RDMA_CARD.search(each.read_text())]:
        return Finding(
            "RDMA",
            "warning",
            f"there is a card at {', '.join(cards)} but no RDMA device, {consequence}",
            "load its RDMA driver on the host, such as mlx5_ib or efa. If `rdma system` says "
            "exclusive, move the device into this container's network namespace",
        )
    return Finding("RDMA", "ok", f"this host has no RDMA device, {consequence}")


def _gpu_direct(gpus: int) -> Finding:
    if any((_SYS / each / "version").exists() for each in _PEER_MEMORY):
        return Finding("GPUDirect", "ok", "through the peer memory module")
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if kernel >= _DMA_BUF_FROM and all(map(_exports_dma_buf, range(gpus))):
        return Finding("GPUDirect", "ok", "through DMA-BUF")
    return Finding(
        "GPUDirect",
        "warning",
        "the cards cannot reach GPU memory, so UCX copies it through the host in small pieces",
        "load nvidia_peermem on the host, or use NVIDIA's open kernel driver with Linux 5.12 or "
        "later. Most GeForce cards have neither",
    )


def _exports_dma_buf(gpu: int) -> bool:
    driver, device, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), gpu)
    driver.cuDeviceGetAttribute(ctypes.byref(answer), _DMA_BUF_SUPPORTED, device)
    return bool(answer.value)


def _names(ports: list[Port]) -> str:
    return ", ".join(port.name for port in ports)
