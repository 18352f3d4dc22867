"""One NIXL agent over UCX, and its registrations."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from akv.backends import Block, Network, Region, TransportSpec
from akv_nixl.cuda_driver import work_on
from akv_nixl.devices import AgentAddresses
from akv_nixl.library import bare_agent, bindings
from akv_nixl.listeners import Listeners
from akv_nixl.ranges import HOST, MemorySpace, describe, ranges_of, register
from akv_nixl.ucx import UcxBackend

# A probe is a write of no bytes, from this array in the writer to this array in the receiver. The
# receiver must still answer it. It has no bytes because another process may have taken the
# receiver's port, and UCX would store them there at the address given.
_PROBE = np.zeros(64, np.uint8)


class AgentMetadata(msgspec.Struct, frozen=True, array_like=True):
    """What a writer needs in order to connect. Its holder can write all registered memory.

    `agent` is NIXL's own metadata, and `probe` is the address that a probe writes to.
    """

    name: str
    agent: bytes
    space: MemorySpace
    probe: int
    addresses: AgentAddresses


_LOOPBACK_ADDRESSES = "127.0.0.1", "::1"  # where an agent listens if no link is up


class Agent:
    """One NIXL agent. Every method blocks, and only one thread at a time may call them."""

    def __init__(self, name: str, spec: TransportSpec, backend: UcxBackend) -> None:
        self._name, self._spec, self.backend = name, spec, backend
        self._space = MemorySpace(spec.memory, spec.device)
        self._agent: Any = None
        self._weak_agent: Callable[[], object] = lambda: None
        self._handles: set[int] = set()
        self._listeners = Listeners()
        self._may_be_copying = False
        self._siblings = itertools.count()

    def sibling(self, backend: UcxBackend) -> "Agent":
        """Return an extra agent with other devices. The caller must still `create` it."""
        return Agent(f"{self._name}-{next(self._siblings)}", self._spec, backend)

    def create(self, regions: list[Region]) -> AgentMetadata:
        try:
            return self._create(regions)
        except BaseException:
            self._let_go()
            raise

    def _create(self, regions: list[Region]) -> AgentMetadata:
        self._nixl, spec = bindings(), self._spec
        if spec.memory == "cuda":
            work_on(spec.device)

        def start_ucx() -> tuple[bytes, Sequence[str]]:
            self._agent = bare_agent(self._name)
            self._weak_agent = weakref.ref(self._agent)
            self.backend.create(self._agent, self._name)
            return bytes(self._agent.getLocalMD()), self.backend.listens_on or _LOOPBACK_ADDRESSES

        self._listeners.open(start_ucx)
        if regions:
            register(self._agent, self._space, regions)
        register(self._agent, HOST, [Region(_PROBE.ctypes.data, len(_PROBE))])
        metadata = self._agent.getLocalMD()
        return AgentMetadata(
            self._name, metadata, self._space, _PROBE.ctypes.data, self.backend.addresses
        )

    def outdated(self) -> bool:
        """Whether a new agent would do better, because a listener or a device has changed."""
        lost_a_listener = self._listeners.prune() < len(self.backend.listens_on)
        return lost_a_listener or self.backend.outdated()

    def progress(self) -> None:
        self._may_be_copying = True  # a receiver cannot see which writes UCX has finished
        self._agent.getNotifs({})

    def load(self, peer: AgentMetadata) -> Network:
        try:
            return self.backend.connect(
                partial(self._agent.loadRemoteMD, peer.agent), peer.addresses
            )
        except self._nixl.nixlBackendError as error:
            raise ConnectionError(f"{error}: {self.backend.explain(peer.addresses)}") from error

    def unload(self, peer: AgentMetadata) -> None:
        self._agent.invalidateRemoteMD(peer.name)

    def prepare(
        self, peer: AgentMetadata, sources: Sequence[Block], destinations: Sequence[Block]
    ) -> int:
        """Return the handle of a write that has not started. With no blocks, it is a probe."""
        here, there = self._space, peer.space
        if sources:
            ours, theirs, lengths = ranges_of(sources, destinations)
        else:
            here = there = HOST
            ours, theirs, lengths = np.array([[_PROBE.ctypes.data], [peer.probe], [0]])
        lists = describe(here, ours, lengths), describe(there, theirs, lengths)
        handle = int(self._agent.createXferReq(self._nixl.NIXL_WRITE, *lists, peer.name))
        self._handles.add(handle)
        return handle

    def post(self, handle: int) -> bool:
        """Start a write, and say whether it is done."""
        return bool(self._agent.postXferReq(handle) == self._nixl.NIXL_SUCCESS)

    def check(self, handle: int) -> bool:
        return bool(self._agent.getXferStatus(handle) == self._nixl.NIXL_SUCCESS)

    def release(self, handle: int) -> None:
        """Forget a handle. Its write goes on, and nothing can show any more when that ends."""
        if handle in self._handles:
            self._handles.remove(handle)
            with suppress(Exception):  # NIXL complains of a peer that has gone
                self._agent.releaseXferReq(handle)

    def destroy(self) -> None:
        """Close every connection and registration. If this raises, it may be called again."""
        self._may_be_copying |= bool(self._handles)
        if self._handles:
            # A post that fails can leave copies within the host queued, and UCX aborts the process
            # if it closes with any. Those copies need no peer, so one call runs them all.
            with suppress(Exception):
                self.progress()
            self._await_device()  # while the peer's memory is still mapped here
        for handle in list(self._handles):
            self.release(handle)
        self._let_go()
        if self._weak_agent() is not None:
            raise RuntimeError(f"the NIXL agent {self._name} is still referenced")
        if self._may_be_copying:
            self._await_device()  # closing makes progress, which can queue more copies

    def _let_go(self) -> None:
        self._listeners.prune()
        self._listeners = Listeners()
        self._agent = None  # the last reference, since handles are plain numbers

    def _await_device(self) -> None:
        """Wait until the GPU has finished every copy that UCX has started.

        UCX destroys its CUDA streams without waiting, and their copies then go on. Nobody else can
        name those streams, so only synchronising the whole device proves that the copies are over.
        """
        if self._space.memory == "cuda":
            torch.cuda.synchronize(self._space.device)
