"""What a store must do, and what it may assume.

A store keeps values under names. It knows nothing of their format, and may lose any at any time.
It is lent staging slots and never the engine's pages.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from akv.backends.transport import Region

STORE_ENTRY_POINTS = "akv.stores"
"""The entry point group of stores. Each entry point is named for a URL scheme."""


@dataclass(frozen=True)
class StoreSpec:
    """What a store is built from.

    Attributes:
        url: As the user gave it, except that a bare path has become a `file:` URL.
        timeout: Seconds after which the runtime no longer waits for a call. A store that can give
            up safely should do so then, with `TimeoutError`, not counting the time that the call
            has spent queued behind calls that succeeded.
        options: The user's options for this store.
    """

    url: str
    timeout: float
    options: Mapping[str, str]


class Store(Protocol):
    """Keeps values under names, each of which is 66 lower-case hexadecimal digits.

    The runtime makes several calls at once, and never cancels one.

    A call that returns, or that raises `OSError`, has finished with its buffers. An `OSError` fails
    that call alone, and the store is tried again later. After any other exception the buffers may
    still be in use, so the runtime closes the store, and the other backends carry on. If the
    exception was a `MemoryError` or a failed thread start, the runtime then builds another store
    from the same `StoreSpec`.
    """

    @property
    def memory(self) -> Collection[str]:
        """The kinds of memory that it can read and write, as torch device types."""

    @property
    def batch(self) -> int:
        """How many names `has` can answer for in about one round trip."""

    async def start(self, regions: list[Region]) -> None:
        """Learn where all buffers will lie. Raise for a mistake, not for a server that is down."""

    async def has(self, names: Sequence[str]) -> list[bool]:
        """Say which names have a value. This changes nothing, not even the order of eviction."""

    async def read(self, names: Sequence[str], buffers: Sequence[memoryview]) -> list[int | None]:
        """Put the start of each value in its buffer, and return its size, or `None` for no value.

        If a value does not fit, do not read the rest of it, and return any size that is larger than
        the buffer.
        """

    async def write(self, names: Sequence[str], buffers: Sequence[memoryview]) -> None:
        """Set each value. No reader may see a part of one, even if this process is killed."""

    async def touch(self, names: Sequence[str]) -> None:
        """Mark the values that exist as used, in this order. Without eviction, do nothing."""

    async def delete(self, names: Sequence[str]) -> None:
        """Remove the values that exist."""

    async def close(self) -> None:
        """Release everything. Once this has returned, no earlier call may touch a buffer.

        No other call is running, and none follows. The runtime also calls this after a failed
        `start`.
        """


class CachedReads(Protocol):
    """What a store may add if some of its values are in this host's memory.

    A fetch then reads those values on its own threads. From the first value that is not in memory,
    it uses `Store.read`.
    """

    @property
    def reads_cached(self) -> bool:
        """Whether to call `read_cached`. It is asked once, after `start`."""

    def read_cached(self, name: str, buffer: memoryview) -> bool:
        """Fill `buffer` and return true, if the value is in memory and is of exactly that size.

        It must never wait, and should keep the GIL. Any thread may call it, even during or after
        `close`. When it returns or raises, it has finished with the buffer.
        """


class Limited(Protocol):
    """What a store may add if it knows its own limit.

    A publish then leaves out the tail of a prompt that would only evict that prompt's head.
    """

    def capacity(self, size: int) -> int:
        """How many values of `size` bytes it can keep at once."""


class Listable(Protocol):
    """What a store may add if it can list its values, so that they can be shown or removed."""

    async def scan(self, cursor: bytes | None) -> tuple[list[tuple[str, int]], bytes | None]:
        """Return a bounded batch of names with their sizes in bytes, and the next call's cursor.

        The cursor is `None` at the start and at the end. Any other is good for one call to the
        store that gave it, so start again after an error. A batch before the end may be empty.

        A scan changes no value, and lists only those of this store's namespace or prefix. It lists
        each value that is there throughout, even if others are deleted, and may repeat a name.

        Raises:
            PermissionError: The store may not list. The message names the permission.
        """


class Evicting(Protocol):
    """What a store may add if it evicts values itself, so that routers can be told."""

    def on_evicted(self, callback: Callable[[Sequence[str]], None]) -> None:
        """Have `callback` called on the runtime's loop with the names that this process evicts.

        This is called once, before `start`. The names given to `delete` are not reported.
        """


class StoreFactory(Protocol):
    def __call__(self, spec: StoreSpec) -> Store:
        """Check `spec` and return a store that has not yet acquired anything.

        Raises:
            ValueError: The URL or an option is wrong. The message must not show a password.
            ImportError: Its client is not installed. The message says how to install it.
        """
