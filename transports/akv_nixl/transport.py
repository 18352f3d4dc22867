"""The backend contract, met with NIXL agents."""

import itertools
from typing import TypeVar

from akv.backends import Region, TransportSpec
from akv_nixl.agent import SEGMENTS, ucx_setting
from akv_nixl.inlet import NixlInlet
from akv_nixl.outlet import NixlOutlet

_Gateway = TypeVar("_Gateway", NixlInlet, NixlOutlet)


class NixlTransport:
    """Sending and receiving have separate agents, each on its own thread.

    A long copy out then never delays bytes coming in, and either can be destroyed alone.
    """

    shared = True  # every agent registers all the memory, so one for each peer would cost too much
    exclusive = False
    in_place = True

    def __init__(self, spec: TransportSpec) -> None:
        if spec.memory not in SEGMENTS:
            raise ValueError(f"the nixl transport cannot register {spec.memory} memory")
        for name, value in spec.options.items():
            if name != "engine_config" or not isinstance(value, str):
                raise ValueError(
                    f"the nixl transport has one option, the string engine_config: "
                    f"got {name}={value!r}"
                )
        if spec.loopback and (devices := ucx_setting(spec, "NET_DEVICES", "lo")) != "lo":
            raise ValueError(
                f"this runtime listens on loopback, and UCX_NET_DEVICES or engine_config would "
                f"open its memory on {devices!r}: unset that, or listen beyond loopback"
            )
        self._spec = spec
        self._names = (f"akv-{spec.name}-{number}" for number in itertools.count())
        self._gateways: list[NixlInlet | NixlOutlet] = []

    async def start(self, regions: list[Region]) -> None:
        self.remap(regions)

    def remap(self, regions: list[Region]) -> None:
        self._regions = regions

    async def open_inlet(self) -> NixlInlet:
        return await self._open(NixlInlet(next(self._names), self._spec))

    async def open_outlet(self) -> NixlOutlet:
        return await self._open(NixlOutlet(next(self._names), self._spec))

    async def close(self) -> None:
        try:
            for gateway in self._gateways:
                await gateway.close()
        finally:
            self.abandon()

    def abandon(self) -> None:
        for gateway in self._gateways:
            gateway.stop()

    async def _open(self, gateway: _Gateway) -> _Gateway:
        self._gateways = [*(other for other in self._gateways if not other.stopped), gateway]
        try:
            await gateway.open(self._regions)
        except Exception:
            await gateway.close()
            raise
        return gateway
