"""The contracts between akv and its backends, which import nothing else from akv.

A transport is a `TransportFactory` under the entry point group `akv.transports`, and a store a
`StoreFactory` under `akv.stores`. Each gets data only: it never sees a cache, a lease or a ticket.
Its methods are called on the runtime's loop and must not block it.
"""

from akv.backends.addresses import Addresses, resolve
from akv.backends.blocks import Block, merged
from akv.backends.sizes import parse_size
from akv.backends.store import STORE_ENTRY_POINTS, CachedReads, Store, StoreFactory, StoreSpec
from akv.backends.threads import defer_to_loop
from akv.backends.transport import (
    MAX_RANGES,
    TRANSPORT_ENTRY_POINTS,
    Connection,
    Handle,
    Inlet,
    Outlet,
    Ranges,
    Region,
    Revokes,
    Spans,
    Transport,
    TransportFactory,
    TransportSpec,
)

__all__ = [
    "MAX_RANGES",
    "STORE_ENTRY_POINTS",
    "TRANSPORT_ENTRY_POINTS",
    "Addresses",
    "Block",
    "CachedReads",
    "Connection",
    "Handle",
    "Inlet",
    "Outlet",
    "Ranges",
    "Region",
    "Revokes",
    "Spans",
    "Store",
    "StoreFactory",
    "StoreSpec",
    "Transport",
    "TransportFactory",
    "TransportSpec",
    "defer_to_loop",
    "merged",
    "parse_size",
    "resolve",
]
