"""The backend contract, met with plain sockets."""

import re

from akv.backends import Region, TransportSpec, resolve
from akv_tcp.inlet import TcpInlet
from akv_tcp.listener import Listener
from akv_tcp.memory import Memory
from akv_tcp.outlet import TcpOutlet


class TcpTransport:
    shared = False  # so that revoking one peer disturbs no other
    exclusive = False

    def __init__(self, spec: TransportSpec) -> None:
        for name, value in spec.options.items():
            if name != "port" or not _is_port(value):
                raise ValueError(
                    f'the tcp transport has one option, port, a string from "0" to "65535": '
                    f"got {name}={value!r}"
                )
        self.in_place = spec.memory == "cpu"
        self._address = spec.host, int(spec.options.get("port", "0"))
        self._listener: Listener | None = None
        self._open: set[TcpInlet | TcpOutlet] = set()

    async def start(self, regions: list[Region]) -> None:
        self.remap(regions)
        self._listener = Listener(await resolve(*self._address))

    def remap(self, regions: list[Region]) -> None:
        self._memory = Memory(regions)

    async def open_inlet(self) -> TcpInlet:
        self._open.add(inlet := TcpInlet(self._running(), self._memory, self._open.discard))
        return inlet

    async def open_outlet(self) -> TcpOutlet:
        self._running()
        self._open.add(outlet := TcpOutlet(self._memory, self._open.discard))
        return outlet

    async def close(self) -> None:
        self.abandon()  # everything stops, even if the waits below are cancelled
        for end in list(self._open):
            await end.close()

    def abandon(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        for end in self._open:
            end.stop()

    def _running(self) -> Listener:
        if self._listener is None:
            raise RuntimeError("the tcp transport is not running")
        return self._listener


def _is_port(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[0-9]{1,5}", value)) and int(value) < 65536
