"""A NIXL agent over a back end other than UCX. All its calls run on a `WatchedThread`."""

import mmap
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec
import numpy as np
import psutil

from akv.backends import Block, Network, Region, SignalSocket
from akv_nixl.library import bare_agent, bindings
from akv_nixl.network import rdma_cards, rdma_cards_given
from akv_nixl.obstacles import no_port
from akv_nixl.ranges import HOST, describe, ranges_of, register
from akv_nixl.unproven.watchdog import WatchedThread

T = TypeVar("T")

MOST_CONNECTIONS = 250  # in an agent's life. With libfabric, its 256th peer would wait for ever.
NO_ROOM = f"NIXL agent is being replaced, or has its limit of {MOST_CONNECTIONS} peers"
_COUNT_BYTES = 8

_mapped_for_good: list[mmap.mmap] = []  # a late read may store into any agent's counts


class UnprovenMetadata(msgspec.Struct, frozen=True, array_like=True):
    """What a writer needs in order to connect. `counts` is the address of the agent's counts."""

    name: str
    agent: bytes
    counts: int

    @property
    def runtime(self) -> str:
        """The part of the name that all the agents of one runtime share."""
        return self.name.rpartition("-")[0]


class ConnectionTable:
    """The connections that an agent has had. Each keeps its index for the agent's life."""

    def __init__(self) -> None:
        self._sockets: list[SignalSocket] = []

    @property
    def full(self) -> bool:
        return len(self._sockets) == MOST_CONNECTIONS

    @property
    def wasted(self) -> bool:
        """Whether this agent has no room, and a new one would have some."""
        return self.full and any(each.error is not None for each in self._sockets)

    def take(self, socket: SignalSocket) -> int:
        self._sockets.append(socket)
        return len(self._sockets) - 1


class UnprovenAgent:
    """An agent for host memory. Callers make its NIXL calls on `thread`, as `submit` does.

    Attributes:
        counts: A count of arrived writes for each connection. A receiver updates its counts, and a
            writer reads the receiver's count into its own.
        failed: A call has failed. libfabric may then blame the wrong peer, and never return from
            the next call for the right one, so a writer makes no more calls.
    """

    def __init__(self, name: str, backend: str, regions: list[Region]) -> None:
        self._page = mmap.mmap(-1, MOST_CONNECTIONS * _COUNT_BYTES, mmap.MAP_PRIVATE)
        _mapped_for_good.append(self._page)
        self.counts = np.frombuffer(self._page, np.int64)
        self.failed = False
        self._agent: Any = None
        self._loaded: set[str] = set()  # for good: libfabric cannot load a name a second time
        self.thread = WatchedThread(f"akv-{backend.lower()}")
        try:
            created = self.thread.submit(lambda: self._create(name, backend, regions))
            self.metadata = created.result()
            self.network = _network_of(backend, self.metadata.agent)
        except BaseException:
            self.destroy()
            raise

    def submit(self, step: Callable[[], T]) -> Future[T]:
        """Run a writer's step, unless an earlier one has failed."""

        def run() -> T:
            if self.failed:
                raise ConnectionError("NIXL has reported an error, so its agent is being replaced")
            try:
                return step()
            except Exception:
                self.failed = True
                raise

        return self.thread.submit(run)

    def destroy(self) -> None:
        """Destroy the agent now or, if a call is stuck, whenever that call returns."""
        self.thread.end(lambda: setattr(self, "_agent", None))
        self._page.madvise(mmap.MADV_DONTNEED)

    def notifications(self) -> list[bytes]:
        """Make progress, and return the notifications that have arrived."""
        return [message for each in self._agent.getNotifs({}).values() for message in each]

    def send_probe(self, peer: UnprovenMetadata, notification: bytes) -> None:
        """Send a notification with no write. This waits until the receiver makes progress."""
        if peer.name not in self._loaded:
            self._agent.loadRemoteMD(peer.agent)
            self._loaded.add(peer.name)
        self._agent.genNotif(peer.name, notification)

    def write(
        self,
        peer: UnprovenMetadata,
        sources: Sequence[Block],
        destinations: Sequence[Block],
        then: bytes,
    ) -> int:
        """Start a write, and return its handle. The notification comes after all its bytes."""
        return self._post(self._nixl.NIXL_WRITE, peer, sources, destinations, then)

    def read_count(self, peer: UnprovenMetadata, theirs: int, ours: int) -> int:
        """Start to read one of the receiver's counts into one of ours, and return the handle."""
        here = Block.at(self.metadata.counts + ours * _COUNT_BYTES, _COUNT_BYTES)
        there = Block.at(peer.counts + theirs * _COUNT_BYTES, _COUNT_BYTES)
        return self._post(self._nixl.NIXL_READ, peer, [here], [there], b"")

    def finish(self, handle: int) -> bool:
        """Release a handle if it is done. libfabric would go on using one that is not."""
        if done := bool(self._agent.getXferStatus(handle) == self._nixl.NIXL_SUCCESS):
            self._agent.releaseXferReq(handle)
        return done

    def _create(self, name: str, backend: str, regions: list[Region]) -> UnprovenMetadata:
        self._nixl, self._agent = bindings(), bare_agent(name)
        plugins = {each.lower(): each for each in self._agent.getAvailPlugins()}
        if backend.lower() not in plugins:
            raise ValueError(f"NIXL has no back end {backend!r}, only {sorted(plugins.values())}")
        try:
            self._agent.createBackend(plugins[backend.lower()], {})
        except self._nixl.nixlNotFoundError:
            raise RuntimeError(
                f"NIXL could not load its {backend} plug-in, which usually lacks a library: "
                "NIXL_LOG_LEVEL=INFO shows which"
            ) from None
        except self._nixl.nixlBackendError:
            cause = no_port() or "it has logged why"
            raise RuntimeError(f"NIXL's {backend} back end did not start, and {cause}") from None
        counts = Region(self.counts.ctypes.data, self.counts.nbytes)
        register(self._agent, HOST, [*regions, counts])
        return UnprovenMetadata(name, self._agent.getLocalMD(), counts.address)

    def _post(
        self,
        what: Any,
        peer: UnprovenMetadata,
        ours: Sequence[Block],
        theirs: Sequence[Block],
        then: bytes,
    ) -> int:
        here, there, lengths = ranges_of(ours, theirs)
        lists = describe(HOST, here, lengths), describe(HOST, there, lengths)
        handle = int(self._agent.createXferReq(what, *lists, peer.name, then))
        self._agent.postXferReq(handle)
        return handle


def _network_of(backend: str, metadata: bytes) -> Network:
    """Tell TCP from RDMA, by whether the metadata names one of this process's TCP listeners.

    Without an RDMA provider, libfabric falls back to TCP in silence.
    """
    for each in psutil.Process().net_connections("tcp"):
        address = socket.inet_pton(each.family, each.laddr.ip)
        name = each.laddr.port.to_bytes(2) + bytes(4 * (each.family == socket.AF_INET6)) + address
        if each.status == psutil.CONN_LISTEN and name in metadata:
            cause = no_port() or f"{backend} has no provider for {', '.join(rdma_cards())}"
            return Network("tcp", fallback=f"at the sender, {cause}" if rdma_cards() else None)
    return Network("rdma" if backend.lower() == "libfabric" and rdma_cards_given() else "unknown")
