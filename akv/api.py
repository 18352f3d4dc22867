"""The names that `akv` exports. The modules that they come from are private."""

from akv.cache.buffers import Buffers
from akv.cache.cache import Cache
from akv.cache.group import Group
from akv.cache.layout import NO_PAGE
from akv.cache.pool import PagePool
from akv.cache.reservation import Reservation
from akv.cache.scope import Scope
from akv.errors import (
    AddressError,
    AkvError,
    ChecksumError,
    ClosedError,
    ConfigError,
    DeclinedError,
    IncompatiblePeerError,
    LayoutError,
    MemoryHeldError,
    OverloadedError,
    PageBusyError,
    PageError,
    PayloadError,
    PeerLostError,
    ProtocolError,
    SourceRestartedError,
    StoreError,
    TicketError,
    TicketExpiredError,
    TicketInUseError,
    TicketMismatchError,
    TransferCancelledError,
    TransferTimeoutError,
    TransportError,
    UntrustedPeerError,
)
from akv.options import load_options
from akv.outcomes import Held, Result, StoreContents
from akv.prefix.events import StoreEvent
from akv.prefix.prompt import UNNAMED, Prompt
from akv.runtime.blocking import BlockingRuntime, BlockingTransfer
from akv.runtime.ranks.group import Ranks
from akv.runtime.ranks.verdicts import Verdict
from akv.runtime.runtime import Runtime
from akv.runtime.standalone_lookup import PrefixLookup
from akv.settings import Settings, StoreSettings
from akv.telemetry.statistics import Statistics, StoreStatistics, Timing
from akv.ticket import Ticket
from akv.transfers.stream import Stream
from akv.transfers.transfer import Transfer

__all__ = [
    "NO_PAGE",
    "UNNAMED",
    "AddressError",
    "AkvError",
    "BlockingRuntime",
    "BlockingTransfer",
    "Buffers",
    "Cache",
    "ChecksumError",
    "ClosedError",
    "ConfigError",
    "DeclinedError",
    "Group",
    "Held",
    "IncompatiblePeerError",
    "LayoutError",
    "MemoryHeldError",
    "OverloadedError",
    "PageBusyError",
    "PageError",
    "PagePool",
    "PayloadError",
    "PeerLostError",
    "PrefixLookup",
    "Prompt",
    "ProtocolError",
    "Ranks",
    "Reservation",
    "Result",
    "Runtime",
    "Scope",
    "Settings",
    "SourceRestartedError",
    "Statistics",
    "StoreContents",
    "StoreError",
    "StoreEvent",
    "StoreSettings",
    "StoreStatistics",
    "Stream",
    "Ticket",
    "TicketError",
    "TicketExpiredError",
    "TicketInUseError",
    "TicketMismatchError",
    "Timing",
    "Transfer",
    "TransferCancelledError",
    "TransferTimeoutError",
    "TransportError",
    "UntrustedPeerError",
    "Verdict",
    "load_options",
]
