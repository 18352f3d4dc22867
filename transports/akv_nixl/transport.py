"""The paths that NIXL offers. akv chooses them, and leaves UCX no unsafe one to choose."""

import itertools
import re

from akv.backends import Path, Region, Revocation, Transport, TransportSpec
from akv_nixl import unproven
from akv_nixl.agent import Agent
from akv_nixl.inlet import NixlInlet
from akv_nixl.outlet import NixlOutlet
from akv_nixl.outlets import OutletGroup
from akv_nixl.ranges import SEGMENTS
from akv_nixl.ucs import event_thread
from akv_nixl.ucx import Ucx, UcxBackend

# UCX's `cma` names its target by process id, so a late write can land in a stranger. Neither value
# of `SHM_DEVICES` has it, nor UCX's shared memory. The second leaves `cuda_ipc`.
_NETWORK_ONLY, _CUDA_IPC_TOO = "", "^memory"


def create(spec: TransportSpec) -> Transport:
    _check(spec)
    if (backend := spec.options.get("backend", "UCX").upper()) != "UCX":
        _check_for(backend, spec)
        return unproven.create(spec, backend)
    ucx, numbers = Ucx(spec), itertools.count()

    def agent(backend: UcxBackend) -> Agent:
        return Agent(f"akv-{spec.name}-{next(numbers)}", spec, backend)

    def path(name: str, revocation: Revocation, shm_devices: str) -> Path:
        def open_inlet(regions: list[Region]) -> NixlInlet:
            return NixlInlet(agent(UcxBackend(ucx, shm_devices)), regions)

        def open_outlet(regions: list[Region]) -> OutletGroup:
            return OutletGroup(
                UcxBackend(ucx, shm_devices),
                lambda backend: NixlOutlet(agent(backend), regions, on_host=spec.memory == "cpu"),
            )

        return Path(
            name=name,
            shared=True,  # an agent registers all the memory, so one for each peer costs too much
            revocation=revocation,
            open_inlet=open_inlet,
            open_outlet=open_outlet,
        )

    paths = [path("nixl", Revocation.BY_CLOSING, _NETWORK_ONLY)]
    if spec.memory == "cuda" and ucx.settings.allows("cuda_ipc"):
        paths.insert(0, path("cuda-ipc", Revocation.WITH_WRITER, _CUDA_IPC_TOO))
    shares_memory = any(ucx.settings.allows(each) for each in ("posix", "sysv", "cma"))
    return Transport(paths, spec.memory, shares_memory, event_thread)


def _check(spec: TransportSpec) -> None:
    if spec.memory not in SEGMENTS:
        raise ValueError(f"the nixl transport cannot register {spec.memory} memory")
    for name, value in spec.options.items():
        if name not in ("backend", "engine_config") or not isinstance(value, str):
            raise ValueError(
                f"the nixl transport's options are the strings port, backend and engine_config: "
                f"got {name}={value!r}"
            )


def _check_for(backend: str, spec: TransportSpec) -> None:
    if not re.fullmatch(r"\w{1,32}", backend, re.ASCII):
        given = spec.options["backend"]
        raise ValueError(f"backend is a NIXL back end such as UCX or LIBFABRIC: got {given!r}")
    if spec.options.get("engine_config"):
        raise ValueError(f"engine_config has settings for UCX, and the back end is {backend}")
    if spec.loopback:
        raise ValueError(
            f"this runtime listens on loopback, and the {backend} back end would open its slots to "
            "the network: listen beyond loopback, or leave backend out"
        )
