"""Giving bare NIXL the network, back end and settings that akv had in the same process."""

import os
import re
from typing import Any

from akv.copy import shared_slots
from akv_nixl.library import bindings
from akv_nixl.network import interfaces, parse_address

Backend = tuple[str, dict[str, str]]
"""The arguments of NIXL's `createBackend`."""

_created: list[Backend] = []


def record_backends() -> None:
    """Note each back end that this process creates from now on.

    akv chooses an agent's devices and settings by the host, the GPU and the peer. Repeating its
    very call is the one way to be sure of the same choice.
    """
    agent_class = bindings().nixlAgent
    create = agent_class.createBackend

    def noting(agent: Any, name: str, parameters: dict[str, str]) -> Any:
        backend = create(agent, name, parameters)
        _created.append((name, dict(parameters)))
        return backend

    agent_class.createBackend = noting


def backend_like(path: str, transport: str, host: str, *, on_host: bool) -> Backend:
    """Return the back end for a fair comparison with `path`, which akv has just used.

    Raises:
        ValueError: There is none.
    """
    if transport == "tcp":
        return _over_tcp(host, on_host=on_host)
    if not _created:
        raise ValueError(f"the {transport} transport does not use NIXL")
    name, parameters = _created[-1]
    if path == shared_slots.NAME and name == "UCX":  # UCX gets its own shared memory back
        settings = re.sub(r",?\bSHM_DEVICES=[^,]*", "", parameters["engine_config"])
        return name, parameters | {"engine_config": settings.lstrip(",")}
    if path == shared_slots.NAME:
        raise ValueError(f"NIXL's {name} back end is not known to use shared memory")
    return name, parameters


def _over_tcp(host: str, *, on_host: bool) -> Backend:
    address = parse_address(host.strip("[]"))
    holders = [each.name for each in interfaces(address).values() if address in each.addresses]
    # The environment overrides any other way to say these, and UCX reads it for each agent.
    # On a host with a GPU, NIXL refuses a `UCX_TLS` that leaves out CUDA, even for host memory.
    os.environ["UCX_TLS"] = "^sm" if on_host else "tcp,cuda_copy"
    os.environ["UCX_NET_DEVICES"] = holders[0] if holders else "lo"
    family = "inet" if address.version == 4 else "inet6"
    return "UCX", {"engine_config": f"TCP_BRIDGE_ENABLE=y,TCP_AF_PRIO={family}"}
