"""akv's NIXL transport, over the UCX back end.

Its one option, `engine_config`, adds UCX settings for this runtime's agents alone: `"TLS=tcp"`
keeps them on TCP. `UCX_*` environment variables override it.
"""

from akv.backends import Transport, TransportSpec
from akv_nixl.transport import NixlTransport

__all__ = ["create"]


def create(spec: TransportSpec) -> Transport:
    return NixlTransport(spec)
