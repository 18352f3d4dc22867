"""The paths that NIXL offers. akv chooses them, and leaves UCX no unsafe one to choose."""

import itertools
import os

from akv.backends import Path, Region, Revocation, Transport, TransportSpec
from akv_nixl.agent import SEGMENTS, Agent
from akv_nixl.inlet import NixlInlet
from akv_nixl.outlet import NixlOutlet

# UCX's `cma` names its target by process id, so a late write can land in a stranger. Neither value
# of `SHM_DEVICES` has it, nor UCX's shared memory. The second leaves `cuda_ipc`.
_NETWORK_ONLY, _CUDA_IPC_TOO = "", "^memory"
_NAMES = {  # by which `TLS` can mean each
    "posix": {"posix", "mm", "sm", "shm"},
    "sysv": {"sysv", "mm", "sm", "shm"},
    "cma": {"cma", "sm", "shm"},
    "cuda_ipc": {"cuda_ipc", "cuda"},
}


def create(spec: TransportSpec) -> Transport:
    _check(spec)
    numbers = itertools.count()

    def path(name: str, revocation: Revocation, shm_devices: str) -> Path:
        def agent() -> Agent:
            return Agent(f"akv-{spec.name}-{next(numbers)}", spec, shm_devices)

        def open_inlet(regions: list[Region]) -> NixlInlet:
            return NixlInlet(agent(), regions)

        def open_outlet(regions: list[Region]) -> NixlOutlet:
            return NixlOutlet(agent(), regions, on_host=spec.memory == "cpu")

        return Path(
            name=name,
            shared=True,  # an agent registers all the memory, so one for each peer costs too much
            revocation=revocation,
            open_inlet=open_inlet,
            open_outlet=open_outlet,
        )

    paths = [path("nixl", Revocation.BY_CLOSING, _NETWORK_ONLY)]
    if spec.memory == "cuda" and _allows(spec, "cuda_ipc"):
        paths.insert(0, path("cuda-ipc", Revocation.WITH_WRITER, _CUDA_IPC_TOO))
    shares_memory = any(_allows(spec, each) for each in ("posix", "sysv", "cma"))
    return Transport(paths, spec.memory, shares_memory)


def _check(spec: TransportSpec) -> None:
    if spec.memory not in SEGMENTS:
        raise ValueError(f"the nixl transport cannot register {spec.memory} memory")
    for name, value in spec.options.items():
        if name != "engine_config" or not isinstance(value, str):
            raise ValueError(
                f"the nixl transport's options are the strings port and engine_config: "
                f"got {name}={value!r}"
            )
    if spec.loopback and (devices := _setting(spec, "NET_DEVICES", "lo")) != "lo":
        raise ValueError(
            f"this runtime listens on loopback, and UCX_NET_DEVICES or engine_config would "
            f"open its memory on {devices!r}: unset that, or listen beyond loopback"
        )
    within_host = {"self", "knem", "xpmem", "cuda_copy", "gdr_copy"}.union(*_NAMES.values())
    if set((allowed := _setting(spec, "TLS", "all")).split(",")) <= within_host:
        raise ValueError(
            f"UCX_TLS or engine_config sets TLS to {allowed!r}, which has no network transport, "
            "and NIXL needs one: add tcp. Peers on one host still use shared slots"
        )
    if (devices := _setting(spec, "SHM_DEVICES", _NETWORK_ONLY)) != _NETWORK_ONLY:
        raise ValueError(
            f"UCX_SHM_DEVICES or engine_config sets SHM_DEVICES to {devices!r}, which could let a "
            "late write land in another process: unset it. Peers on one host use shared slots"
        )


def _setting(spec: TransportSpec, name: str, default: str) -> str:
    """Return what UCX will use. The environment overrides an agent's own settings."""
    given = spec.options.get("engine_config", "").split(",")
    settings = dict(setting.strip().partition("=")[::2] for setting in given)
    return os.environ.get(f"UCX_{name}", settings.get(name, default))


def _allows(spec: TransportSpec, transport: str) -> bool:
    """Whether UCX's `TLS` setting allows one of its transports."""
    setting = _setting(spec, "TLS", "all")
    listed = {name.lstrip("^\\") for name in setting.split(",")}
    return setting.startswith("^") != bool(listed & (_NAMES[transport] | {"all"}))
