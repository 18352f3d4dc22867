"""The settings with which an agent starts UCX."""

from akv.backends import TransportSpec


def backend_parameters(spec: TransportSpec, shm_devices: str) -> dict[str, str]:
    """Return the parameters of NIXL's UCX back end. This may block."""
    # Without TCP_CONN_NB, one unreachable peer blocks the agent's thread for seconds.
    ucx = ["TCP_CONN_NB=y", "NET_DEVICES=lo" * spec.loopback, spec.options.get("engine_config")]
    ucx.append(f"SHM_DEVICES={shm_devices}")
    return {"engine_config": ",".join(filter(None, ucx))}
