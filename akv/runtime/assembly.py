"""Building a runtime's parts, and taking them apart again."""

import ctypes

import anyio
from anyio.abc import TaskGroup

from akv.backends import Region
from akv.cache.scope import digest_of, meaning_of
from akv.errors import TransportError
from akv.protocol.core import Core
from akv.protocol.messages import Profile
from akv.runtime.channel import Channel
from akv.runtime.configuration import Configuration
from akv.runtime.copying import copier_for
from akv.runtime.driver import Driver
from akv.runtime.gateways import Doors
from akv.runtime.ledger import Ledger
from akv.runtime.log import log
from akv.runtime.processes import this_process
from akv.ticket import Endpoint

_HOLDS: set["Assembly"] = set()
"""Keeps registered memory allocated, whatever the host drops. What is in doubt never leaves."""


class Assembly:
    """The order is: hold the memory, register, use, prove that access has ended, deregister."""

    def __init__(self, config: Configuration) -> None:
        self._config = config
        self._channel: Channel | None = None
        self._meaning = meaning_of(config.scope, config.cache._layout)
        self.digest = digest_of(self._meaning)
        self.endpoint: Endpoint | None = None

    async def start(self, ledger: Ledger, tasks: TaskGroup) -> Driver:
        _HOLDS.add(self)
        config, settings = self._config, self._config.settings
        self._channel = Channel(settings, config.keys)
        bound = await self._channel.bind(config.listen)
        self._copier = await anyio.to_thread.run_sync(copier_for, config.cache, settings)
        layout, doors = config.cache._layout, Doors(config.transport)
        regions = [*(Region(*region) for region in layout.regions), *self._copier.regions]
        try:
            await config.transport.start(regions)
            await doors.prepare()
        except Exception as error:
            name = config.transport_name
            raise TransportError(f"the {name} transport did not start: {error}") from error
        self.endpoint = Endpoint(config.advertise or bound.host, bound.port, config.incarnation)
        profile = Profile(
            incarnation=config.incarnation,
            endpoint=str(self.endpoint),
            transport=config.transport_name,
            meaning=self._meaning,
            layout=layout,
            staging=self._copier.staging,
            peer_timeout=float(settings.peer_timeout),
            process=this_process(),
        )
        fields = {"endpoint": profile.endpoint, "transport": profile.transport}
        log("info", "runtime_started", **fields, digest=self.digest, keys=bool(config.keys))
        core = Core(profile, settings, config.registry, shared=config.transport.shared)
        return Driver(core, ledger, self._channel, doors, self._copier, tasks)

    async def close(self, *, in_doubt: bool) -> None:
        try:
            if in_doubt:
                self._config.transport.abandon()
                # The interpreter clears `_HOLDS` as it shuts down, while a peer may still write.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            else:
                await self._config.transport.close()
                _HOLDS.discard(self)
        finally:
            if self._channel is not None:
                await self._channel.close()
