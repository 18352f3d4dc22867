"""Writing to peers that are reached by another interface or IP version than that of `listen`."""

from collections.abc import Callable

import msgspec

from akv.backends import SignalSocket
from akv_nixl.agent import Card
from akv_nixl.outlet import NixlOutlet, NixlWriter
from akv_nixl.ucx import Backend


class Outlets:
    """Each such way takes one more agent, since UCX chooses badly among an agent's interfaces.

    It opens when a peer first needs it. Closing destroys them all.
    """

    def __init__(self, backend: Backend, open_outlet: Callable[[Backend], NixlOutlet]) -> None:
        self._backend, self._open = backend, open_outlet
        self._outlets = {backend.way: open_outlet(backend)}

    def connect(self, socket: SignalSocket, metadata: bytes) -> NixlWriter:
        theirs = msgspec.msgpack.decode(metadata, type=Card).reach
        backend = self._backend.detour(theirs) or self._backend
        if backend.way not in self._outlets:
            self._outlets[backend.way] = self._open(backend)
        return self._outlets[backend.way].connect(socket, metadata)

    def progress(self) -> float:
        return min(each.progress() for each in self._outlets.values())

    def outdated(self) -> bool:
        return any(each.outdated() for each in self._outlets.values())

    def close(self) -> None:
        for each in self._outlets.values():
            each.close()
