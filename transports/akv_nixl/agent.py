"""One NIXL agent and its registrations."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from akv.backends import Block, Network, Region, TransportSpec, merged
from akv_nixl.devices import Reach
from akv_nixl.library import bindings
from akv_nixl.listeners import Listeners
from akv_nixl.ucx import Backend

SEGMENTS = {"cpu": "DRAM_SEG", "cuda": "VRAM_SEG"}

# A probe is a write of no bytes, from here to here. It still needs an answer, and it harms nobody
# if another process has taken its target's port: UCX would store any bytes at the address given.
_PROBE = np.zeros(64, np.uint8)


class Place(msgspec.Struct, frozen=True, array_like=True):
    memory: str
    device: int


class Card(msgspec.Struct, frozen=True, array_like=True):
    """The transport's metadata. It gives its holder access to all registered memory."""

    name: str
    agent: bytes
    place: Place
    probe: int
    reach: Reach


_HOST = Place("cpu", 0)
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
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = config.useListenThread = False

        def start_ucx() -> tuple[bytes, Sequence[str]]:
            self._agent = self._nixl.nixlAgent(self._name, config)
            self._survivor = weakref.ref(self._agent)
            self.backend.create(self._agent, self._name)
            return bytes(self._agent.getLocalMD()), self.backend.listens_on or _STAND_INS

        self._listeners.open(start_ucx)
        for place, memory in (self._place, regions), (_HOST, [(_PROBE.ctypes.data, len(_PROBE))]):
            if entries := [(address, length, place.device, "") for address, length in memory]:
                try:
                    self._agent.registerMem(self._nixl.nixlRegDList(self._segment(place), entries))
                except self._nixl.nixlBackendError as error:
                    raise RuntimeError(
                        f"NIXL did not register {sum(length for _, length in memory):,} bytes of "
                        f"{place.memory} memory ({error}), and has logged why{self.backend.hint()}"
                    ) from error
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
            columns = [(*starts, lengths) for starts, lengths in map(merged, sources, destinations)]
            ours, theirs, lengths = map(np.concatenate, zip(*columns, strict=True))
        else:
            here = there = _HOST
            ours, theirs, lengths = np.array([[_PROBE.ctypes.data], [card.probe], [0]])
        lists = self._describe(here, ours, lengths), self._describe(there, theirs, lengths)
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

    def _segment(self, place: Place) -> Any:
        return getattr(self._nixl, SEGMENTS[place.memory])

    def _describe(self, place: Place, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Any:
        table = np.empty((len(starts), 3), np.int64)
        table[:, 0], table[:, 1], table[:, 2] = starts, lengths, place.device
        return self._nixl.nixlXferDList(self._segment(place), table.view(np.uint64))
