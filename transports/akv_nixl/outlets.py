"""Writing to peers that are reached by another interface, IP version or RDMA port than usual."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from akv.backends import SignalSocket
from akv_nixl.agent import Card
from akv_nixl.devices import Reach
from akv_nixl.outlet import NixlOutlet, NixlWriter
from akv_nixl.ucx import Backend


class Outlets:
    """Each such way takes one more agent, since UCX chooses badly among an agent's devices.

    It opens when a peer first needs it. Closing destroys them all.
    """

    def __init__(self, backend: Backend, open_outlet: Callable[[Backend], NixlOutlet]) -> None:
        self._backend, self._open = backend, open_outlet
        self._outlets = {(backend.way, backend.rails): open_outlet(backend)}
        for theirs in tuple(backend.ucx.on_other_rails):  # registering later would stall the rest
            with suppress(Exception):  # a peer that still needs it hears why
                self._toward(theirs)

    def connect(self, socket: SignalSocket, metadata: bytes) -> NixlWriter:
        theirs = msgspec.msgpack.decode(metadata, type=Card).reach
        return self._toward(theirs).connect(socket, metadata)

    def progress(self) -> float:
        return min(each.progress() for each in self._outlets.values())

    def outdated(self) -> bool:
        return any(each.outdated() for each in self._outlets.values())

    def close(self) -> None:
        for each in self._outlets.values():
            each.close()

    def _toward(self, theirs: Reach) -> NixlOutlet:
        backend = self._backend.detour(theirs) or self._backend
        if (key := (backend.way, backend.rails)) not in self._outlets:
            self._outlets[key] = self._open(backend)
        return self._outlets[key]
