"""Receiving: one agent, whose destruction revokes every connection to it."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from akv.backends import Region, Revokes, Spans, TransportSpec
from akv_nixl.agent import Agent, ucx_setting
from akv_nixl.worker import Worker

# Where writes need our polls, their traffic keeps the naps short. Elsewhere polls only cost CPU.
_BUSY_NAP = 0.001
_CANNOT_MAP = {"tcp", "self", "cuda_copy"}


class NixlInlet:
    def __init__(self, name: str, spec: TransportSpec) -> None:
        self.metadata = b""
        self.revokes = _revokes(spec)
        self._agent = Agent(name, spec)
        self._expected = 0
        self._worker = Worker("akv-nixl-receive", self._progress)

    @property
    def stopped(self) -> bool:
        return self._worker.stopped

    async def open(self, regions: list[Region]) -> None:
        card = await self._worker.call(lambda: self._agent.create(regions))
        self.metadata = msgspec.msgpack.encode(card)

    def allow(self, grant: int, spans: Callable[[], Spans]) -> None:
        """NIXL does not show its target a write, so there is nothing to check one against."""

    def withdraw(self, grant: int) -> None:
        """See `allow`."""

    def expect(self, writes: int) -> None:
        was_idle, self._expected = not self._expected, writes
        if writes:
            self._worker.hurry(0 if was_idle else _BUSY_NAP)

    async def outdated(self) -> bool:
        return await self._worker.call(self._agent.outdated)

    async def close(self) -> None:
        self._expected = 0
        if not self.stopped:
            await self._worker.call(self._agent.destroy)
            self.stop()

    def stop(self) -> None:
        self._worker.stop()

    def _progress(self) -> int:
        if not self._expected:
            return 0
        with suppress(Exception):  # a broken connection is its writer's to report
            self._agent.progress()
        return 1


def _revokes(spec: TransportSpec) -> Revokes:
    """No NIXL call names the path that a writer uses, so go by the paths that UCX may choose."""
    if set(ucx_setting(spec, "TLS", "all").split(",")) <= _CANNOT_MAP:
        return Revokes.ANY_WRITER
    # NVLink can map a device's memory into another host.
    return Revokes.OTHER_HOSTS if spec.memory == "cpu" else Revokes.NO_WRITER
