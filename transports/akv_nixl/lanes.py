"""Asking UCX which transports and devices it has chosen for a peer. NIXL has no call for that.

UCX lists its contexts and their endpoints in a tree of names (`ucs/vfs/base/vfs_obj.h`), where an
endpoint's name is its address. `ucp_ep_print_info` then describes that endpoint's *lanes*.

If that fails, the network is shown as "unknown", and the receiver polls as it does over TCP.
"""

import ctypes
import re
from collections.abc import Callable
from functools import partial

from akv.backends import Network
from akv_nixl.devices import AgentAddresses
from akv_nixl.ucs import library, printed

_CONTEXTS = "/ucp/context"
_LANE = re.compile(r"lane\[\d+\]: *\d+:(\w+/\S+)\.\d+ (.*)")
_WITHIN_HOST = "cuda_ipc/", "cma/"
_ONE_SIDED = "rc_", "dc_"


class Endpoints:
    """The endpoints of one agent's UCX worker. Only the agent's thread may use this.

    Args:
        agent: The agent's name, which NIXL gives to its context from release 1.5 on. UCX keeps 31
            characters of it.
        create_backend: The constructor calls this, and sees which context it adds.
    """

    def __init__(self, agent: str, create_backend: Callable[[], object]) -> None:
        names = re.compile(rf"{re.escape(agent)}|ucp_context_\d+")
        earlier = set(names.findall(_listing(_CONTEXTS)))
        create_backend()
        added = set(names.findall(_listing(_CONTEXTS))) - earlier
        self._worker = None  # another library may have made a context at the same moment
        if agent in added or len(added) == 1:
            workers = f"{_CONTEXTS}/{agent if agent in added else added.pop()}/worker"
            self._worker = f"{workers}/{_listing(workers)}"

    def lanes_added_by(self, connect: Callable[[], object]) -> tuple[str, ...]:
        """Call `connect`, and return the lanes for its writes, such as "rc_mlx5/mlx5_0:1".

        There are none if UCX does not show exactly one new endpoint.
        """
        earlier = self._addresses()
        connect()
        if len(added := self._addresses() - earlier) != 1:
            return ()
        endpoint = ctypes.c_void_p(int(added.pop(), 16))
        return lanes_for_writes(printed(partial(library().ucp_ep_print_info, endpoint)))

    def _addresses(self) -> set[str]:
        if self._worker is None:
            return set()
        _listing(self._worker)  # only this makes UCX add the endpoints that are new
        return set(_listing(f"{self._worker}/ep").split("0x")[1:])


def lanes_for_writes(description: str) -> tuple[str, ...]:
    """Pick out the lanes that carry writes from UCX's description of an endpoint.

    If no lane offers remote memory access, UCX sends a write as messages on the `am` lane.
    """
    lanes = _LANE.findall(description)
    direct = [name for name, roles in lanes if " rma_bw#" in roles]
    return tuple(dict.fromkeys(direct or [name for name, roles in lanes if "am" in roles.split()]))


def network_of(lanes: tuple[str, ...], sender: AgentAddresses, receiver: AgentAddresses) -> Network:
    if local := tuple(lane for lane in lanes if lane.startswith(_WITHIN_HOST)):
        return Network("local", local)
    if not all(lane.startswith("tcp/") for lane in lanes):
        return Network("rdma", lanes)
    return Network("tcp", lanes, _why_tcp(sender, receiver)) if lanes else Network("unknown")


def is_one_sided(network: Network) -> bool:
    """Whether the receiver's card can store a write with no help from its process."""
    return bool(network.lanes) and all(lane.startswith(_ONE_SIDED) for lane in network.lanes)


def _why_tcp(sender: AgentAddresses, receiver: AgentAddresses) -> str | None:
    sides = {"sender": sender, "receiver": receiver}
    if not any(side.ports or side.unused for side in sides.values()):
        return None
    lacks = [
        f"at the {name}, {side.unused}" if side.unused else f"the {name} has no RDMA device"
        for name, side in sides.items()
        if not side.ports
    ]
    return "; ".join(lacks) or (
        f"UCX found no way from the sender's {', '.join(sender.ports)} to the receiver's "
        f"{', '.join(receiver.ports)}: check that they are on one fabric, and run `akv doctor` on "
        "both hosts"
    )


def _listing(folder: str) -> str:
    """Return the names in a folder, with nothing between them.

    UCX calls back under a spinlock, for which a thread that destroys an agent waits with the GIL.
    So the callback cannot be Python's.
    """
    list_names = library().ucs_vfs_path_list_dir
    return printed(partial(list_names, folder.encode(), ctypes.CDLL(None).fputs))
