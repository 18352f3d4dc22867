"""akv's plain TCP transport. It moves host memory, so a device's pages go through slots.

Each write follows its signal on the connection's own socket. No address crosses the wire: the
reader asks where a signal's bytes belong, and stores them itself.
"""

from akv.backends import Path, Revocation, Transport, TransportSpec
from akv_tcp.inlet import TcpInlet
from akv_tcp.outlet import TcpOutlet

__all__ = ["create"]


def create(spec: TransportSpec) -> Transport:
    for name, value in spec.options.items():
        raise ValueError(f"the tcp transport has one option, port: got {name}={value!r}")
    path = Path(
        name="tcp",
        shared=False,  # so that revoking one peer disturbs no other
        revocation=Revocation.AT_ONCE,
        open_inlet=lambda _: TcpInlet(),
        open_outlet=lambda _: TcpOutlet(),
    )
    return Transport([path], "cpu", shared_slots=False)
