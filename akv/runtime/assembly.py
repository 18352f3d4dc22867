"""Building a runtime's parts, and taking them apart again."""

import anyio
from anyio.abc import TaskGroup

from akv.backends import Region
from akv.cache.cache import Cache
from akv.cache.holds import Hold
from akv.cache.scope import Meaning, digest_of, geometry_of, meaning_of
from akv.errors import ClosedError, TransportError
from akv.log import log
from akv.protocol.core import Core
from akv.protocol.messages import Profile
from akv.runtime.channel import Channel, Console
from akv.runtime.configuration import Configuration
from akv.runtime.copying import Copier, HostCopier
from akv.runtime.device_copying import DeviceCopier
from akv.runtime.driver import Driver
from akv.runtime.gateways import Doors
from akv.runtime.ledger import Ledger
from akv.runtime.prefixes import Prefixes
from akv.runtime.processes import this_process
from akv.runtime.ranks import Card, Ranks, Roster
from akv.settings import Settings
from akv.ticket import Endpoint


class Assembly:
    """The order is: hold the memory, register, use, prove that access has ended, deregister."""

    def __init__(
        self, config: Configuration, ranks: Ranks | None, stores: Ledger, console: Console
    ) -> None:
        self._config, self._ranks, self._extents = config, ranks, config.cache._extents
        self.prefixes, self.routes = Prefixes(config, stores), config.routes
        self._console = console
        self._hold: Hold | None = None
        self._channel: Channel | None = None
        self._driver: Driver | None = None
        self._waiting: anyio.CancelScope | None = None
        self._closed = anyio.Event()
        self._geometry = geometry_of(config.cache._layout)
        self.roster: Roster | None = None  # once it has started
        self.endpoint: Endpoint | None = None

    @property
    def meaning(self) -> Meaning:
        return meaning_of(
            self._config.scope, self.roster.geometry if self.roster else self._geometry
        )

    async def start(self, ledger: Ledger, tasks: TaskGroup) -> Driver:
        config, doors = self._config, Doors(self._config.transport)
        async with self._extents.lock:  # no range comes or goes before the registrar is in place
            if config.in_place:
                self._extents.registrars.append(self._register)
            try:
                endpoint = await self._acquire(doors)
            except Exception as error:
                if self._ranks is not None:
                    await self._meet(self._ranks, error)
                raise
            transport = config.transport_name
            card = Card.of(endpoint, config)
            roster = await self._meet(self._ranks, card) if self._ranks else Roster.of({0: card}, 0)
            self.endpoint, self.roster = endpoint, roster
            self.prefixes.open(roster, digest_of(self.meaning))
            profile = Profile(
                incarnation=config.incarnation,
                endpoint=str(endpoint),
                transport=transport,
                meaning=self.meaning,
                layout=config.cache._layout,
                staging=self._copier.staging,
                peer_timeout=float(config.settings.peer_timeout),
                process=this_process(),
                team=roster.team,
            )
            fields = {
                "endpoint": profile.endpoint,
                "transport": transport,
                "keys": bool(config.keys),
            }
            log("info", "runtime_started", **fields, digest=digest_of(profile.meaning))
            self.core = core = Core(
                profile, config.settings, config.registry, shared=config.transport.shared
            )
            assert self._channel is not None
            self._driver = Driver(core, ledger, self._channel, doors, self._copier, tasks)
            return self._driver

    def give_up_waiting(self) -> None:
        """Fail the start, if it waits for other ranks or is going to."""
        self._waiting = self._waiting or anyio.CancelScope()
        self._waiting.cancel()

    async def close(self, *, in_doubt: bool) -> None:
        """Close the peers' side. The stores are closed by themselves."""
        try:
            if self._hold is not None and in_doubt:
                self._config.transport.abandon()
            elif self._hold is not None:
                await self._config.transport.close()
                self._hold.release()
                self._hold = None
        finally:
            if self._hold is not None:
                self._hold.keep()
                self._extents.abandon()
            if self._register in self._extents.registrars:
                self._extents.registrars.remove(self._register)
            self._driver = None
            self._closed.set()
            if self._channel is not None:
                await self._channel.close()

    async def _acquire(self, doors: Doors) -> Endpoint:
        config = self._config
        self._channel = Channel(config.settings, config.keys, self._console)
        bound = await self._channel.bind(config.listen)
        self._copier = await anyio.to_thread.run_sync(
            copier_for, config.cache, config.settings, config.in_place
        )
        self._hold = Hold(f"the {config.transport_name} transport", config.transport, self)
        try:
            await config.transport.start(self._regions())
            await doors.prepare()
        except Exception as error:
            name = config.transport_name
            raise TransportError(f"the {name} transport did not start: {error}") from error
        await self.prefixes.start()
        return Endpoint(config.advertise or bound.host, bound.port, config.incarnation)

    async def _meet(self, ranks: Ranks, own: Card | Exception) -> Roster:
        self._waiting = self._waiting or anyio.CancelScope()
        with self._waiting:
            return await ranks._join(own)
        raise ClosedError("the runtime was closed before the other ranks had started")

    def _regions(self) -> list[Region]:
        own = self._extents.regions() if self._config.in_place else []
        return [*(Region(start, stop - start) for start, stop in own), *self._copier.regions]

    async def _register(self) -> None:
        if (driver := self._driver) is not None and not driver.stopped:
            await driver.register(self._regions())
        if driver is None or driver.stopped:
            await self._closed.wait()


def copier_for(cache: Cache, settings: Settings, in_place: bool) -> Copier:
    if cache.device.type == "cpu" and in_place:
        return HostCopier(cache, settings)
    return DeviceCopier(cache, settings, in_place)
