"""What keeps a process from using its host's RDMA, each with its remedy."""

import re
import resource
from pathlib import Path
from typing import NamedTuple

from akv_nixl.network import rdma_cards, rdma_cards_given, rdma_ports

_STATUS, _USER_IDS = Path("/proc/self/status"), Path("/proc/self/uid_map")
_CAP_IPC_LOCK = 1 << 14
_ALL_USER_IDS = str(2**32 - 1)
_LOCKED_BY_PORT = 4 << 20  # bytes, with room to spare, for a new agent's queues and first buffers


class Obstacle(NamedTuple):
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.remedy}"


def no_port() -> Obstacle | None:
    """Say why there is no port to use, on a host that has RDMA devices."""
    if not (cards := rdma_cards()) or rdma_ports({}):
        return None
    if not (given := rdma_cards_given()):
        return Obstacle(
            f"/dev/infiniband has no node that this process can open for {', '.join(cards)}",
            "give a container --device /dev/infiniband, or a pod the cluster's RDMA resource, and "
            "load the kernel's ib_uverbs module",
        )
    return Obstacle(
        f"no port of {', '.join(given)} is active",
        "check the cables, the switch and the subnet manager with `ibstat` or `rdma link`",
    )


def memlock_limit() -> Obstacle | None:
    """Describe the limit on locked memory, if this process has one.

    For each agent, RDMA locks its queues and all the host memory that it registers.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    [capabilities] = re.findall(rb"^CapEff:\s*(\w+)", _STATUS.read_bytes(), re.MULTILINE)
    # In a user namespace, as in a rootless container, the capability does not lift the limit.
    exempt = int(capabilities, 16) & _CAP_IPC_LOCK and _ALL_USER_IDS in _USER_IDS.read_text()
    if exempt or limit == resource.RLIM_INFINITY:
        return None
    return Obstacle(
        f"this process may lock only {limit >> 10:,} KiB of memory, and RDMA locks its queues and "
        "the host memory that it registers",
        "set `ulimit -l unlimited`, or give a container --ulimit memlock=-1 or IPC_LOCK",
    )


def require_lockable(ports: int) -> None:
    """Raise unless the first receive buffers of so many ports can be locked in memory.

    If UCX cannot lock them, it spins for ever and floods the log.
    """
    if ports and (obstacle := memlock_limit()):
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        pinned = sum(map(int, re.findall(rb"^VmPin:\s*(\d+)", _STATUS.read_bytes(), re.MULTILINE)))
        if (pinned << 10) + ports * _LOCKED_BY_PORT > limit:
            raise RuntimeError(f"UCX cannot open the RDMA ports, because {obstacle}")


def memlock_hint() -> str:
    """Return a sentence to add to an error in opening a device, or in registering memory."""
    limit = memlock_limit() if rdma_cards_given() else None
    return f". A likely cause is that {limit}" if limit else ""
