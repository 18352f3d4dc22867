"""One NIXL agent and its registrations. Every method blocks, and runs on the agent's thread."""

from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from akv.backends import Ranges, Region, TransportSpec
from akv_nixl.library import bindings

SEGMENTS = {"cpu": "DRAM_SEG", "cuda": "VRAM_SEG"}

# Probes read and write here. It lives as long as the process, so a probe never needs a proof.
_PROBE = np.zeros(64, np.uint8)


class Place(msgspec.Struct, frozen=True, array_like=True):
    memory: str
    device: int


class Card(msgspec.Struct, frozen=True, array_like=True):
    """The transport's metadata. It gives its holder access to all registered memory."""

    agent: bytes
    place: Place
    probe: int


_HOST = Place("cpu", 0)


class Agent:
    def __init__(self, name: str, spec: TransportSpec) -> None:
        self._nixl = bindings()
        self._place = Place(spec.memory, spec.device)
        if spec.memory == "cuda":
            torch.cuda.set_device(spec.device)  # UCX works in the calling thread's CUDA context
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = config.useListenThread = False
        # Without TCP_CONN_NB, one unreachable peer blocks this thread for seconds.
        ucx = ["TCP_CONN_NB=y", "NET_DEVICES=lo" * spec.loopback, spec.options.get("engine_config")]
        self._agent = self._nixl.nixlAgent(name, config)
        self._agent.createBackend("UCX", {"engine_config": ",".join(filter(None, ucx))})
        self._registered: list[Any] = []

    def register(self, regions: list[Region]) -> Card:
        for place, memory in (self._place, regions), (_HOST, [(_PROBE.ctypes.data, len(_PROBE))]):
            entries = [(address, length, place.device, "") for address, length in memory]
            descriptors = self._nixl.nixlRegDList(self._segment(place), entries)
            self._agent.registerMem(descriptors)
            self._registered.append(descriptors)
        return Card(self._agent.getLocalMD(), self._place, _PROBE.ctypes.data)

    def progress(self) -> None:
        self._agent.getNotifs({})

    def load(self, card: Card) -> str:
        name: bytes = self._agent.loadRemoteMD(card.agent)
        return name.decode()

    def unload(self, remote: str) -> None:
        self._agent.invalidateRemoteMD(remote)

    def prepare(self, remote: str, card: Card, ranges: Ranges | None) -> int:
        """Return the handle of a write of `ranges`, or of a probe. It has touched nothing yet."""
        here, there = self._place, card.place
        if ranges is None:
            here = there = _HOST
            ranges = Ranges(*np.array([[_PROBE.ctypes.data], [card.probe], [len(_PROBE)]]))
        sources = self._describe(here, ranges.sources, ranges.lengths)
        destinations = self._describe(there, ranges.destinations, ranges.lengths)
        return int(self._agent.createXferReq(self._nixl.NIXL_WRITE, sources, destinations, remote))

    def estimate_us(self, handle: int) -> int:
        return int(self._agent.estimateXferCost(handle)[0])

    def post(self, handle: int) -> bool:
        """Start a write, and say whether it is done. On one host this call is the whole copy."""
        return bool(self._agent.postXferReq(handle) == self._nixl.NIXL_SUCCESS)

    def check(self, handle: int) -> bool:
        return bool(self._agent.getXferStatus(handle) == self._nixl.NIXL_SUCCESS)

    def release(self, handle: int) -> None:
        """Forget a handle. This does not stop its write: it only loses the evidence."""
        self._agent.releaseXferReq(handle)

    def destroy(self) -> None:
        while self._registered:
            self._agent.deregisterMem(self._registered.pop())
        del self._agent  # the last reference, since handles are plain numbers

    def _segment(self, place: Place) -> Any:
        return getattr(self._nixl, SEGMENTS[place.memory])

    def _describe(self, place: Place, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Any:
        table = np.empty((len(starts), 3), np.uint64)
        table[:, 0], table[:, 1], table[:, 2] = starts, lengths, place.device
        return self._nixl.nixlXferDList(self._segment(place), table)
