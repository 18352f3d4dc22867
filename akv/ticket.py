"""Tickets, which name a transfer, and the endpoints inside them."""

import ipaddress
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from numbers import Integral
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from akv.errors import AddressError, TicketError

MAX_TEXT = 512
MAX_SOURCES = 256
MAX_COUNT = 2**31 - 1

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")  # or an IPv4 address
_IPV6 = re.compile(r"(\[)?(?P<address>[0-9A-Fa-f:.]{2,45})(?(1)\])")
_ENDPOINT = re.compile(
    r"tcp://(?P<host>.{1,253}):(?P<port>[0-9]{1,5})(?P<memory>/memory)?"
    r"(?:#(?P<incarnation>[0-9a-f]{1,32}))?"
)


def parse_host(text: str) -> str:
    """Return a host as an address spells it, or raise `ValueError`.

    An IPv6 address may come with or without brackets. All its spellings give the same result, and
    an IPv4-mapped one gives the IPv4 address.
    """
    if _NAME.fullmatch(text):
        return text
    if (match := _IPV6.fullmatch(text)) is None:
        raise ValueError(f"{reprlib.repr(text)} is neither a name nor an IP address")
    address = ipaddress.IPv6Address(match["address"])
    return str(address.ipv4_mapped or f"[{address}]")


class Endpoint(NamedTuple):
    """`tcp://host:port`, optionally followed by `#incarnation` to name one run of a runtime.

    The port is required. It is therefore whatever follows the last colon, even if an IPv6 host has
    no brackets, as when Kubernetes expands `tcp://$(POD_IP):5600`.

    With `/memory` after the port, it names the sender that serves that runtime's memory tier.
    """

    host: str
    port: int
    incarnation: str | None = None
    memory: bool = False

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        match = _ENDPOINT.fullmatch(text) if isinstance(text, str) else None
        if match is not None and int(match["port"]) <= 65535:
            with suppress(ValueError):
                host, port = parse_host(match["host"]), int(match["port"])
                return cls(host, port, match["incarnation"], bool(match["memory"]))
        raise AddressError(
            f"malformed address {reprlib.repr(text)}: expected tcp://host:port, "
            "such as tcp://127.0.0.1:5600 or tcp://[::1]:5600"
        )

    @property
    def bare_host(self) -> str:
        """The host as sockets take it, with no brackets."""
        return self.host.strip("[]")

    @property
    def address(self) -> str:
        return f"tcp://{self.host}:{self.port}{'/memory' * self.memory}"

    def __str__(self) -> str:
        return f"{self.address}#{self.incarnation}" if self.incarnation else self.address


class _CheckedFields(msgspec.Struct):
    """A ticket's limits. msgspec checks only conversions, so each ticket is converted to this."""

    key: Annotated[str, Meta(min_length=1, max_length=MAX_TEXT)]
    content: Annotated[str, Meta(max_length=MAX_TEXT)]
    tokens: Annotated[int, Meta(ge=0, le=MAX_COUNT)]
    attempt: Annotated[int, Meta(ge=0, le=MAX_COUNT)]


class _Keyed(msgspec.Struct, frozen=True):
    """The base of `Ticket`, which holds the one field that may be given by position."""

    key: str


class Ticket(_Keyed, frozen=True, kw_only=True):
    """Plain data that names one transfer. Both sides pass the same ticket.

    Attributes:
        key: The request's id.
        source: The sending runtime's `endpoint` or, if it has several ranks, its `sources`. A bare
            address works too, and then means whichever runtime listens there.
        tokens: How many tokens of cache the transfer covers.
        content: A tag for what the pages hold, such as a hash of the prompt, adapter and salt.
        attempt: Tells apart prefills of one request. A key and an attempt are sent once.

    Raises:
        TicketError: A field has the wrong type, or is out of range.
        AddressError: A source is malformed.
    """

    source: str | tuple[str, ...]
    tokens: int
    content: str = ""
    attempt: int = 0

    def __post_init__(self) -> None:
        for name in _CheckedFields.__struct_fields__:
            if type(value := getattr(self, name)) not in (str, int, bool):
                force_setattr(self, name, _plain(value))
        try:
            msgspec.convert(self, _CheckedFields, from_attributes=True)
            (self.key + self.content).encode()
        except msgspec.ValidationError as error:
            raise TicketError(f"malformed ticket: {error}") from None
        except UnicodeEncodeError:
            raise TicketError("a ticket's key and content must be valid Unicode") from None
        if isinstance(self.source, list):
            force_setattr(self, "source", tuple(self.source))
        if isinstance(self.source, tuple) and not 1 <= len(self.source) <= MAX_SOURCES:
            raise TicketError(f"a ticket needs 1 to {MAX_SOURCES} sources, not {len(self.source)}")
        if isinstance(self.source, tuple):
            force_setattr(self, "source", tuple(map(_plain_address, self.source)))
        else:
            force_setattr(self, "source", _plain_address(self.source))
        repeats, unbound = _flaws_of(self.source)
        if repeats:
            raise TicketError(f"{self} lists a source twice")
        if unbound:
            raise AddressError(f"{self} names port 0 as its source: pass runtime.endpoint")

    def to_dict(self) -> dict[str, Any]:
        """Return the ticket as JSON-safe data."""
        return msgspec.structs.asdict(self)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Ticket":
        """Rebuild a ticket from `to_dict`, or raise `TicketError` naming the field at fault.

        Fields that a later release has added are ignored.
        """
        try:
            return msgspec.convert(data, Ticket)
        except msgspec.ValidationError as error:
            raise TicketError(f"malformed ticket: {error}") from None

    def __str__(self) -> str:
        return f"request {self.key!r} attempt {self.attempt}"


TicketId = tuple[str, int]


def id_of(ticket: Ticket) -> TicketId:
    return ticket.key, ticket.attempt


def endpoints_of(ticket: Ticket) -> tuple[Endpoint, ...]:
    return _parse_all(ticket.source)


@lru_cache(maxsize=1024)  # a worker sees the same few sources in every ticket
def _parse_all(sources: str | tuple[str, ...]) -> tuple[Endpoint, ...]:
    return tuple(map(Endpoint.parse, sources if isinstance(sources, tuple) else [sources]))


@lru_cache(maxsize=1024)
def _flaws_of(sources: str | tuple[str, ...]) -> tuple[bool, bool]:
    """Return whether an address is listed twice, and whether any address has port 0."""
    endpoints = _parse_all(sources)
    repeats = len({endpoint.address for endpoint in endpoints}) < len(endpoints)
    return repeats, any(endpoint.port == 0 for endpoint in endpoints)


def is_count(value: Any) -> bool:
    """Whether `value` is a whole number that a message can carry. NumPy's integers count."""
    if type(value) is int:
        return 0 <= value <= MAX_COUNT
    whole = isinstance(value, (int, Integral)) and not isinstance(value, bool)
    return whole and 0 <= int(value) <= MAX_COUNT


def _plain_address(source: Any) -> str:
    if not isinstance(source, str):
        Endpoint.parse(source)  # raises, with the form that is expected
    return str.__str__(source)


def _plain(value: Any) -> Any:
    """Convert NumPy's integers and subclasses of `str`, which msgspec does not take."""
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, Integral) else value
