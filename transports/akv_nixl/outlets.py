"""Writing to peers that are reached by another interface, IP version or RDMA port than usual."""

import logging
import time
from collections.abc import Callable

import msgspec

from akv.backends import SignalSocket
from akv_nixl.agent import AgentMetadata
from akv_nixl.devices import AgentAddresses
from akv_nixl.outlet import NixlOutlet, NixlWriter
from akv_nixl.ucx import UcxBackend

_REMEMBERED = 3600.0  # seconds after the last write, for which a rotation reopens a peer's rail


class OutletGroup:
    """The main sending agent, and extra agents for the peers that its devices do not suit.

    Each other choice of devices takes an agent of its own, because UCX chooses badly among the
    devices of one agent. An extra agent for TCP opens when a peer first needs it. One for RDMA
    would hold up every other peer while it registers memory, so it opens only in a rotation.
    Closing the group destroys them all.
    """

    def __init__(
        self, backend: UcxBackend, open_outlet: Callable[[UcxBackend], NixlOutlet]
    ) -> None:
        self._backend, self._open = backend, open_outlet
        self._outlets = {(backend.tcp_device, backend.rails): open_outlet(backend)}
        self._on_other_rails = backend.ucx.on_other_rails
        for theirs, used in self._on_other_rails.copy().items():
            if time.monotonic() > used + _REMEMBERED or not self._open_rail(theirs):
                self._on_other_rails.pop(theirs, None)

    def connect(self, socket: SignalSocket, metadata: bytes) -> NixlWriter:
        theirs = msgspec.msgpack.decode(metadata, type=AgentMetadata).addresses
        if self._lacks_rail(theirs):
            raise ConnectionError("the sender has yet to open its ports on the receiver's rail")
        return self._toward(theirs).connect(socket, metadata)

    def progress(self) -> float:
        return min(each.progress() for each in self._outlets.values())

    def outdated(self) -> bool:
        lacking = any(map(self._lacks_rail, self._on_other_rails.copy()))
        return lacking or any(each.outdated() for each in self._outlets.values())

    def close(self) -> None:
        for each in self._outlets.values():
            each.close()

    def _lacks_rail(self, theirs: AgentAddresses) -> bool:
        if theirs not in self._on_other_rails or (None, theirs.ports) in self._outlets:
            return False  # this comes first, since `extra_for` reads the host's devices
        other = self._backend.extra_for(theirs)
        return other is not None and bool(other.rails)

    def _open_rail(self, theirs: AgentAddresses) -> bool:
        try:
            self._toward(theirs)
        except Exception as error:
            logging.getLogger("akv").warning("no agent could open on %s: %s", theirs.ports, error)
            return False
        return True

    def _toward(self, theirs: AgentAddresses) -> NixlOutlet:
        backend = self._backend.extra_for(theirs) or self._backend
        if (key := (backend.tcp_device, backend.rails)) not in self._outlets:
            self._outlets[key] = self._open(backend)
        return self._outlets[key]
