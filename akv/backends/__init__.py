"""The contracts between akv and its backends, which import nothing else from akv.

A transport is a `TransportFactory` under the entry point group `akv.transports`, and a store a
`StoreFactory` under `akv.stores`. Each gets data only: it never sees a cache, a lease or a ticket.
A store is called on the runtime's loop, and a transport on the runtime's copy threads.
"""

from akv.backends.addresses import Addresses, resolve
from akv.backends.blocks import Block, merged
from akv.backends.quantities import parse_duration, parse_size
from akv.backends.store import (
    STORE_ENTRY_POINTS,
    CachedReads,
    Evicting,
    Limited,
    Listable,
    Store,
    StoreFactory,
    StoreSpec,
)
from akv.backends.threads import defer_to_loop
from akv.backends.transport import (
    TRANSPORT_ENTRY_POINTS,
    Gateway,
    Inlet,
    Locate,
    Network,
    Outlet,
    Path,
    Reader,
    Region,
    Revocation,
    SignalSocket,
    Transport,
    TransportFactory,
    TransportSpec,
    Writer,
)

__all__ = [
    "STORE_ENTRY_POINTS",
    "TRANSPORT_ENTRY_POINTS",
    "Addresses",
    "Block",
    "CachedReads",
    "Evicting",
    "Gateway",
    "Inlet",
    "Limited",
    "Listable",
    "Locate",
    "Network",
    "Outlet",
    "Path",
    "Reader",
    "Region",
    "Revocation",
    "SignalSocket",
    "Store",
    "StoreFactory",
    "StoreSpec",
    "Transport",
    "TransportFactory",
    "TransportSpec",
    "Writer",
    "defer_to_loop",
    "merged",
    "parse_duration",
    "parse_size",
    "resolve",
]
