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
from akv_nixl.devices import Reach
from akv_nixl.library import bare_agent, bindings
from akv_nixl.listeners import Listeners
from akv_nixl.ranges import HOST, Place, describe, ranges_of, register
from akv_nixl.ucx import Backend

# A probe is a write of no bytes, from here to here. It still needs an answer, and it harms nobody
# if another process has taken its target's port: UCX would store any bytes at the address given.
_PROBE = np.zeros(64, np.uint8)


class Card(msgspec.Struct, frozen=True, array_like=True):
    """The transport's metadata. It gives its holder access to all registered memory."""

    name: str
    agent: bytes
    place: Place
    probe: int
    reach: Reach


_STAND_INS = "127.0.0.1", "::1"  # where an agent with no link may listen


class Agent:
    """Every method blocks, and one thread at a time may call them."""

    def __init__(self, name: str, spec: TransportSpec, backend: Backend) -> None:
        self._name, self._spec, self.backend = name, spec, backend
        self._place = Place(spec.memory, spec.device)
        self._agent: Any = None
        self._survivor: Callable[[], object] = lambda: None
        self._handles: set[int] = set()
        self._listeners = Listeners()
        self._may_be_copying = False
        self._siblings = itertools.count()

    def sibling(self, backend: Backend) -> "Agent":
        """Return another of this runtime's agents, for a detour. It is not created yet."""
        return Agent(f"{self._name}-{next(self._siblings)}", self._spec, backend)

    def create(self, regions: list[Region]) -> Card:
        try:
            return self._create(regions)
        except BaseException:
            self._let_go()
            raise

    def _create(self, regions: list[Region]) -> Card:
        self._nixl, spec = bindings(), self._spec
        if spec.memory == "cuda":
            torch.cuda.set_device(spec.device)  # UCX works in the calling thread's CUDA context

        def start_ucx() -> tuple[bytes, Sequence[str]]:
            self._agent = bare_agent(self._name)
            self._survivor = weakref.ref(self._agent)
            self.backend.create(self._agent, self._name)
            return bytes(self._agent.getLocalMD()), self.backend.listens_on or _STAND_INS

        self._listeners.open(start_ucx)
        if regions:
            register(self._agent, self._place, regions)
        register(self._agent, HOST, [Region(_PROBE.ctypes.data, len(_PROBE))])
        metadata = self._agent.getLocalMD()
        return Card(self._name, metadata, self._place, _PROBE.ctypes.data, self.backend.reach)

    def outdated(self) -> bool:
        deaf = self._listeners.prune() < len(self.backend.listens_on)
        return deaf or self.backend.outdated()

    def progress(self) -> None:
        self._may_be_copying = True  # a target cannot see which of its writes UCX has finished
        self._agent.getNotifs({})

    def load(self, card: Card) -> Network:
        try:
            return self.backend.connect(partial(self._agent.loadRemoteMD, card.agent), card.reach)
        except self._nixl.nixlBackendError as error:
            raise ConnectionError(f"{error}: {self.backend.explain(card.reach)}") from error

    def unload(self, card: Card) -> None:
        self._agent.invalidateRemoteMD(card.name)

    def prepare(self, card: Card, sources: Sequence[Block], destinations: Sequence[Block]) -> int:
        """Return the handle of a write or, with no blocks, a probe. It has touched nothing yet."""
        here, there = self._place, card.place
        if sources:
            ours, theirs, lengths = ranges_of(sources, destinations)
        else:
            here = there = HOST
            ours, theirs, lengths = np.array([[_PROBE.ctypes.data], [card.probe], [0]])
        lists = describe(here, ours, lengths), describe(there, theirs, lengths)
        handle = int(self._agent.createXferReq(self._nixl.NIXL_WRITE, *lists, card.name))
        self._handles.add(handle)
        return handle

    def post(self, handle: int) -> bool:
        """Start a write, and say whether it is done."""
        return bool(self._agent.postXferReq(handle) == self._nixl.NIXL_SUCCESS)

    def check(self, handle: int) -> bool:
        return bool(self._agent.getXferStatus(handle) == self._nixl.NIXL_SUCCESS)

    def release(self, handle: int) -> None:
        """Forget a handle. This does not stop its write: it only loses the evidence."""
        if handle in self._handles:
            self._handles.remove(handle)
            with suppress(Exception):  # NIXL complains of a peer that has gone
                self._agent.releaseXferReq(handle)

    def destroy(self) -> None:
        """Close every connection and registration, or raise. It may be called again."""
        self._may_be_copying |= bool(self._handles)
        if self._handles:
            # A post that fails can leave copies within the host queued, and UCX aborts the process
            # if it closes with any. They need no peer, so this runs them all.
            with suppress(Exception):
                self.progress()
            self._await_device()  # while the peer's memory is still mapped here
        for handle in list(self._handles):
            self.release(handle)
        self._let_go()
        if self._survivor() is not None:
            raise RuntimeError(f"the NIXL agent {self._name} is still referenced")
        if self._may_be_copying:
            self._await_device()  # closing makes progress, which can queue more

    def _let_go(self) -> None:
        self._listeners.prune()
        self._listeners = Listeners()
        self._agent = None  # the last reference, since handles are plain numbers

    def _await_device(self) -> None:
        """UCX destroys its CUDA streams without waiting, and their copies then go on.

        Nobody else can name those streams, so only the whole device can prove that they are over.
        """
        if self._place.memory == "cuda":
            torch.cuda.synchronize(self._place.device)
