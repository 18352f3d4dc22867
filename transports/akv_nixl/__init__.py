"""akv's NIXL transport.

The option `backend` names NIXL's back end, which is UCX unless it is given.

The option `engine_config` adds UCX settings for this runtime's agents alone: `"TLS=tcp"`
keeps them on TCP. `UCX_*` environment variables override it. Unless `NET_DEVICES` names devices, an
agent has the RDMA ports that are nearest to its GPU, and TCP where the runtime listens.
"""

from akv_nixl.transport import create

__all__ = ["create"]
