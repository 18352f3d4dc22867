"""What a transport must do, and what it may assume.

A transport offers one or more *paths*. On each, bytes leave through an *outlet* and arrive through
an *inlet*. Closing either one *revokes* the writes that use it, which is how memory comes back when
a peer will not answer.

The runtime gives each inlet and outlet a thread, which opens it and makes every call on it and on
its readers or writers. On a `shared` path no call may wait for a peer. On any other path a call may
wait for some milliseconds. A transport starts a thread of its own only to escape from a library
whose calls may never return.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from akv.backends.blocks import Block

TRANSPORT_ENTRY_POINTS = "akv.transports"


class Region(NamedTuple):
    """Memory to register. It stays allocated until every gateway that has it has closed."""

    address: int
    length: int


class Revocation(Enum):
    """What a receiver must do to stop a write, even one whose writer is frozen halfway."""

    AT_ONCE = auto()
    """Nothing, because only `Reader.poll` stores to its memory."""
    BY_CLOSING = auto()
    """Close the inlet."""
    WITH_WRITER = auto()
    """Close the inlet, and learn that the writer has stopped, since that may have mapped the
    memory. Such a path is given slots alone, and only peers whose exit can be seen."""
    UNPROVEN = auto()
    """Nothing is known to stop a write, on either side. Each inlet and outlet of the path is given
    only slots of its own in host memory, whose addresses are never used again."""


@dataclass(frozen=True)
class TransportSpec:
    """What a transport is built from.

    Attributes:
        name: Unique to this start of this runtime.
        memory: The kind of the cache's memory, as a torch device type such as "cpu" or "cuda".
        device: The index of that device.
        host: The name or IP address on which the runtime listens, without brackets.
        loopback: Whether `host` is a loopback address. If so, the transport should use no other.
        options: The user's options for this transport, without `port`, which the runtime takes.
        advertise: The name or IP address that peers dial, if the user has given one.
    """

    name: str
    memory: str
    device: int
    host: str
    loopback: bool
    options: Mapping[str, str]
    advertise: str | None = None


class SignalSocket(Protocol):
    """A connection's stream socket. The runtime has connected it to the right peer, and closes it.

    The transport decides what the writer sends on it. Once the probe is done, only the runtime may
    send in the other direction. These calls never block or raise.
    """

    @property
    def error(self) -> str | None:
        """Why the socket has broken, if a call has found that it has."""

    def fileno(self) -> int: ...

    def send(self, frame: bytes) -> None:
        """Send a frame, and keep for `flush` what the kernel has no room for."""

    def flush(self) -> bool:
        """Return whether nothing is left to send."""

    def receive(self) -> list[bytes]:
        """Return frames that have arrived whole."""

    def close(self) -> None:
        """Only the runtime calls this."""


class Network(NamedTuple):
    """What really carries a connection's bytes. It is shown to operators, and proves nothing.

    Attributes:
        kind: "rdma", "tcp", "local" for memory that both sides reach, or "unknown".
        lanes: The writer's devices in the transport's own words, such as "rc_mlx5/mlx5_0:1".
        fallback: Why this is TCP although one of the two hosts has RDMA. Both sides log it.
    """

    kind: str
    lanes: tuple[str, ...] = ()
    fallback: str | None = None


class Writer(Protocol):
    """The sending end of one connection. After a call raises, it is not written or polled again."""

    @property
    def depth(self) -> int:
        """How many large writes keep the link busy."""

    @property
    def stage_below(self) -> int:
        """Ranges smaller than this move faster through slots. It is read after the probe."""

    @property
    def network(self) -> Network:
        """What carries this connection's bytes. It is read after the probe."""

    def write(self, sources: Sequence[Block], destinations: Sequence[Block], signal: bytes) -> None:
        """Start to copy each source into the peer's block of the same shape.

        `signal` must reach the reader after these bytes, and after the signals of earlier writes.
        The first write is the *probe*. It has no blocks, and must store no byte, since a stranger
        may have taken the inlet's port.
        """

    def poll(self) -> int:
        """Return how many more writes are done, oldest first.

        A write is done when its sources are no longer read and its signal is on its way. Unless the
        path is revoked `AT_ONCE`, its bytes must be visible in the destination too. If this raises,
        the runtime assumes that the writes may still be under way.
        """

    def close(self) -> None:
        """Disconnect from the inlet. Every write is done by now, except perhaps the probe."""


Locate = Callable[[bytes], Sequence[Block] | None]
"""Says where the write with this signal belongs. With `None`, its bytes must be thrown away."""


class Reader(Protocol):
    """The receiving end of one connection. It is polled when its socket is readable."""

    def poll(self, locate: Locate) -> list[bytes]:
        """Return the signals of the writes that have now landed, or raise if it has broken.

        A reader that stores bytes itself asks `locate` where. The answer holds for this call alone.
        """

    def close(self) -> None: ...


class Gateway(Protocol):
    """What inlets and outlets have in common."""

    def progress(self) -> float:
        """Move bytes along, and return how many seconds may pass before the next polls.

        When no write is under way that is `math.inf`, so that an idle runtime uses no CPU.
        """

    def outdated(self) -> bool:
        """Whether a new gateway might reach a peer that this one cannot, as when a link is back.

        The runtime asks when a connection has failed. True starts a rotation, which affects all
        peers.
        """

    def close(self) -> None:
        """Revoke every write, and close the readers or writers that are left.

        When this returns, nothing can arrive in an inlet, not even from a socket's buffer. Nothing
        that was written to an outlet can read its source or store to a peer, though bytes that the
        network has taken may still arrive. If this raises, the memory stays held and the runtime
        calls it again.

        On a path whose revocation is `UNPROVEN`, this need only free what it can.
        """


class Outlet(Gateway, Protocol):
    """The sending end of a path."""

    def connect(self, socket: SignalSocket, metadata: bytes, /) -> Writer: ...


class Inlet(Gateway, Protocol):
    """The receiving end of a path."""

    @property
    def metadata(self) -> bytes:
        """What a writer needs to `connect`.

        Once a connection's probe has landed, that connection must never reach a later inlet.
        """

    def accept(self, socket: SignalSocket, /) -> Reader: ...


@dataclass(frozen=True, kw_only=True)
class Path:
    """One way for bytes to travel between two runtimes.

    Attributes:
        name: Both peers must have a path of this name to use it.
        shared: One inlet and one outlet serve all peers. If not, each has one connection.
        revocation: What stops a write.
        open_inlet: Opens an inlet, even while others are open or closing. It may block.
        open_outlet: The same, for an outlet.
    """

    name: str
    shared: bool
    revocation: Revocation
    open_inlet: Callable[[list[Region]], Inlet]
    open_outlet: Callable[[list[Region]], Outlet]


class Transport(NamedTuple):
    """What a factory returns.

    Attributes:
        paths: In order of preference. Two peers use the first path over which a probe lands.
        memory: The kind of memory that the paths reach, which is the cache's kind or "cpu". Their
            slots are in that memory. If the cache is elsewhere, every byte goes through the slots.
        shared_slots: Whether peers on one host should try akv's shared slots before these.
        reserve: A context manager that acquires what the gateways share, and might not get later if
            the process is short of threads or descriptors. The runtime enters it at the start, and
            leaves it after the last gateway has closed. Entering and leaving may block. Gateways
            must also be able to open without it.
    """

    paths: Sequence[Path]
    memory: str
    shared_slots: bool
    reserve: Callable[[], AbstractContextManager[object]] = nullcontext


class TransportFactory(Protocol):
    def __call__(self, spec: TransportSpec) -> Transport:
        """Check `spec` and describe the paths, acquiring nothing.

        Raises:
            ValueError: An option is wrong, or the transport cannot serve this kind of memory.
        """
