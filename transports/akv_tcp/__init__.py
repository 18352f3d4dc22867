"""akv's plain TCP transport. It moves host memory, so a device's pages go through slots.

Its one option, `port`, is where it listens: `"0"`, the default, takes any free one.
"""

from akv.backends import Transport, TransportSpec
from akv_tcp.transport import TcpTransport

__all__ = ["create"]


def create(spec: TransportSpec) -> Transport:
    return TcpTransport(spec)
