"""akv's NIXL transport, over the UCX back end.

Its one option, `engine_config`, adds UCX settings for this runtime's agents alone: `"TLS=tcp"`
keeps them on TCP. `UCX_*` environment variables override it.
"""

from akv_nixl.transport import create

__all__ = ["create"]
