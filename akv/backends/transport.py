"""What a transport must do, and what it may assume."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

ENTRY_POINTS = "akv.transports"


class Region(NamedTuple):
    """Memory to register. It stays allocated until the transport has closed."""

    address: int
    length: int


class Ranges(NamedTuple):
    """Write `lengths[i]` bytes from address `sources[i]` to the peer's `destinations[i]`.

    Each range lies within one region on each side.
    """

    sources: NDArray[np.int64]
    destinations: NDArray[np.int64]
    lengths: NDArray[np.int64]


@dataclass(frozen=True)
class TransportSpec:
    """What a transport is built from.

    Attributes:
        name: Unique to this start of this runtime.
        memory: The kind of all its memory, as a torch device type such as "cpu" or "cuda".
        device: The index of that device.
        loopback: The runtime listens on loopback only, and so should the transport.
        options: The user's options for this transport.
    """

    name: str
    memory: str
    device: int
    loopback: bool
    options: Mapping[str, str]


class Handle(Protocol):
    """One submitted write."""

    async def done(self) -> None:
        """Return once every byte is visible in the destination and the source is no longer read.

        Only returning proves that. After an exception or a cancellation the transport retains the
        write, and this may be called again.
        """


class Connection(Protocol):
    """A writer's way into one receiver's memory."""

    async def submit(self, ranges: Ranges) -> Handle:
        """Start a write. If this raises, some of it may be under way."""

    def close(self) -> None:
        """Forget the receiver. Called only when every write submitted here is done."""


class Transport(Protocol):
    """Moves bytes from this process's regions into a peer's."""

    async def start(self, regions: list[Region]) -> bytes:
        """Register `regions`, and return the metadata that lets a writer `connect` to them."""

    async def connect(self, metadata: bytes) -> Connection:
        """Connect to a receiver, and return once a probe has landed. This may be cancelled.

        The probe must touch no region on either side.
        """

    def expect(self, writes: int) -> None:
        """Learn how many writes and probes may now arrive. With none, use no CPU for receiving."""

    async def close(self) -> None:
        """Deregister and shut down. Called only when no write is in doubt, in either direction.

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
            ValueError: An option is wrong, or the transport cannot carry this kind of memory.
        """
