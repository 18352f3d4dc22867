"""What a transport must do, and what it may assume.

Bytes leave through an *outlet* and arrive through an *inlet*. Closing either one *revokes* the
writes that use it, which is how memory comes back when a peer will not answer.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

TRANSPORT_ENTRY_POINTS = "akv.transports"

MAX_RANGES = 1 << 24
"""No write has more ranges than this."""


class Region(NamedTuple):
    """Memory to register. It stays allocated until all that was opened with it has closed."""

    address: int
    length: int


class Ranges(NamedTuple):
    """Write `lengths[i]` bytes from address `sources[i]` to the peer's `destinations[i]`.

    There is at least one, none is empty, and each lies within one region on each side. The arrays
    do not change once they are submitted.
    """

    sources: NDArray[np.int64]
    destinations: NDArray[np.int64]
    lengths: NDArray[np.int64]


class Spans(NamedTuple):
    """The memory of one grant, in any order. One range of its write may cover adjacent spans."""

    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]


class Revokes(Enum):
    """Whose writes cannot land once an inlet has closed, even if they are frozen halfway.

    Any other writer may have mapped this memory, and must also be known to have stopped.
    """

    ANY_WRITER = auto()
    OTHER_HOSTS = auto()
    NO_WRITER = auto()


@dataclass(frozen=True)
class TransportSpec:
    """What a transport is built from.

    Attributes:
        name: Unique to this start of this runtime.
        memory: The kind of the cache's memory, as a torch device type such as "cpu" or "cuda".
        device: The index of that device.
        host: The name or IP address on which the runtime listens.
        loopback: That is a loopback address, and the transport should use no other.
        options: The user's options for this transport.
    """

    name: str
    memory: str
    device: int
    host: str
    loopback: bool
    options: Mapping[str, str]


class Handle(Protocol):
    """One submitted write."""

    async def done(self) -> None:
        """Return once every byte is visible in the destination and the source is no longer read.

        Only returning proves that. After an exception or a cancellation the transport retains the
        write, and this may be called again until its outlet starts to close.
        """


class Connection(Protocol):
    """A writer's way into one inlet. Once broken, it never connects again."""

    async def submit(self, grant: int, ranges: Ranges) -> Handle:
        """Start the write of `grant`. If this raises or is cancelled, some may be under way."""

    def close(self) -> None:
        """Forget the inlet. Called only when every write is done, and the outlet is open."""


class Outlet(Protocol):
    """Where writes leave."""

    async def connect(self, host: str, metadata: bytes) -> Connection:
        """Connect to an inlet, and return once a probe has landed. This may be cancelled.

        `host` is the peer's, and is trusted: dial no other, where the transport has a choice. The
        probe must store no byte, since a stranger may have taken the inlet's port.
        """

    async def outdated(self) -> bool:
        """See `Inlet.outdated`."""

    async def close(self) -> None:
        """Return once no write that was submitted here can read its source or store to a peer.

        Bytes that the network has taken may still arrive. It must not wait for a peer. Calls on the
        outlet's connections and handles have been cancelled, and no more follow. Raising proves
        nothing, and it is then called again.
        """


class Inlet(Protocol):
    """Where writes arrive."""

    @property
    def metadata(self) -> bytes:
        """What a writer needs to `connect`. After its probe, that reaches no later inlet."""

    @property
    def revokes(self) -> Revokes:
        """What `close` proves. A transport that cannot tell says `NO_WRITER`."""

    def allow(self, grant: int, spans: Callable[[], Spans]) -> None:
        """One write may now fill `spans()`, which blocks and may be called on any thread.

        A transport that sees writes arrive should refuse all others. No two grants of one
        transport have the same number.
        """

    def withdraw(self, grant: int) -> None:
        """No write of `grant` is under way, and none is allowed any more."""

    def expect(self, writes: int) -> None:
        """Learn how many writes and probes may now arrive. With none, use no CPU."""

    async def outdated(self) -> bool:
        """Whether a new one might reach a peer that this cannot, as after a link has come back.

        It is asked when a connection has failed. True starts a rotation, which all peers feel.
        """

    async def close(self) -> None:
        """Return once nothing can arrive here, not even from a socket's buffer.

        It must not wait for a peer. No other call follows. Raising proves nothing, and it is then
        called again.
        """


class Transport(Protocol):
    """Moves bytes from this process's regions into a peer's."""

    @property
    def shared(self) -> bool:
        """Whether one inlet and one outlet serve all peers. If not, each has one connection."""

    @property
    def exclusive(self) -> bool:
        """Whether a process can have only one of its class at a time."""

    @property
    def in_place(self) -> bool:
        """Whether it registers `TransportSpec.memory`, which all its regions then are.

        If not, they are host memory: the runtime's slots, through which every piece is staged.
        """

    async def start(self, regions: list[Region]) -> None:
        """Learn the memory that inlets and outlets serve. There may be none yet."""

    def remap(self, regions: list[Region]) -> None:
        """Learn the memory that inlets and outlets serve if they are opened from now on.

        Those that are open keep theirs. The runtime closes them before any of it is unmapped.
        """

    async def open_inlet(self) -> Inlet:
        """Open an inlet beside any that are open or closing."""

    async def open_outlet(self) -> Outlet:
        """Open an outlet beside any that are open or closing."""

    async def close(self) -> None:
        """Close what is still open, or was being opened. Called only when no write is in doubt.

        It is also called after a failed `start`.
        """

    def abandon(self) -> None:
        """Stop working, but keep every registration and handle: some memory is in doubt.

        The runtime keeps the transport and its regions referenced until the process ends.
        """


class TransportFactory(Protocol):
    def __call__(self, spec: TransportSpec) -> Transport:
        """Check `spec` and return a transport that has not yet acquired anything.

        Raises:
            ValueError: An option is wrong, or the transport cannot serve this kind of memory.
        """
