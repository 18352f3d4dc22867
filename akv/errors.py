"""Every error that akv raises, each with advice on what a router should do next."""

import reprlib
from collections.abc import Mapping
from typing import Literal, get_args

Retry = Literal["same_ticket", "prefill_again", "give_up"]


class AkvError(Exception):
    """The base of akv's errors.

    `retry` says what to do next. `"same_ticket"` means to try the same ticket again, later or on
    another worker. `"prefill_again"` means to prefill again under a new attempt. `"give_up"` means
    that no retry can help.
    """

    retry: Retry = "give_up"

    def to_dict(self) -> dict[str, str]:
        """Return the error as JSON-safe data."""
        return {"error": type(self).__name__, "message": str(self), "retry": self.retry}

    @staticmethod
    def from_dict(data: Mapping[str, str]) -> "AkvError":
        """Rebuild an error from `to_dict`, or raise `ConfigError`.

        A kind unknown to this version is an `AkvError`, with the advice that it came with.
        """
        match data:
            case {"error": str(kind), "message": str(message)}:
                error, retry = _KINDS.get(kind, AkvError)(message), data.get("retry")
                error.retry = next((each for each in get_args(Retry) if each == retry), error.retry)
                return error
        raise ConfigError(f"an error needs 'error' and 'message': {reprlib.repr(data)}")


class ConfigError(AkvError, ValueError):
    """A setting, a scope or an argument is not usable."""


class AddressError(ConfigError):
    """An address is malformed, or cannot be listened on."""


class LayoutError(ConfigError):
    """Tensors do not describe a paged cache."""


class PageError(AkvError, ValueError):
    """A page table does not fit the cache or the ticket."""


class PageBusyError(PageError):
    """A page is leased to another transfer in a way that excludes this one."""

    retry = "same_ticket"


class PayloadError(AkvError, ValueError):
    """An auxiliary payload is too large, or msgspec cannot carry it."""


class TicketError(AkvError, ValueError):
    """A ticket is malformed, or does not name a transfer that can happen."""


class TicketMismatchError(TicketError):
    """The two sides disagree on a ticket's token count or content."""

    retry = "prefill_again"


class TicketInUseError(TicketError):
    """A ticket was sent twice, or has all the receivers that its send allows."""

    retry = "prefill_again"


class TicketExpiredError(TicketError):
    """A send was not claimed in time, or has ended."""

    retry = "prefill_again"


class SourceRestartedError(TicketError):
    """A ticket names an incarnation of its source that no longer answers at that address."""

    retry = "prefill_again"


class DeclinedError(AkvError):
    """The receiver declined the send."""


class TransferCancelledError(AkvError):
    """One side cancelled the transfer."""

    retry = "prefill_again"


class TransferTimeoutError(AkvError, TimeoutError):
    """A transfer's deadline passed. This says nothing about its memory."""

    retry = "prefill_again"


class OverloadedError(AkvError):
    """A limit has been reached, here or on the peer. The ticket can still be used."""

    retry = "same_ticket"


class ClosedError(AkvError):
    """A runtime is not started, is draining or has closed."""

    retry = "prefill_again"


class IncompatiblePeerError(AkvError):
    """A peer's cache means something else, or the two share no protocol version.

    The send stays open for a receiver that does fit.
    """

    retry = "same_ticket"


class UntrustedPeerError(AkvError):
    """An address is not among a runtime's peers, or the two sides' keys do not match."""


class PeerLostError(AkvError):
    """A peer has stopped answering, or has exited."""

    retry = "prefill_again"


class TransportError(AkvError):
    """Bytes could not be copied or written."""

    retry = "prefill_again"


class ChecksumError(TransportError):
    """The bytes in a receiver's pages are not those in the sender's."""


class ProtocolError(AkvError):
    """A peer sent something that the protocol does not allow."""


class StoreError(AkvError):
    """A store could not be listed, verified or cleared, or a prompt could not be removed."""


class MemoryHeldError(AkvError):
    """A runtime closed without proof that some memory is free. That memory stays leased."""


def error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


_KINDS = {
    name: kind
    for name, kind in dict(globals()).items()
    if isinstance(kind, type) and issubclass(kind, AkvError)
}
