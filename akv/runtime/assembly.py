"""Building a runtime's parts, and taking them apart again."""

import anyio
from anyio.abc import TaskGroup

from akv.backends import Region
from akv.cache.keepalive import KeepAlive
from akv.cache.scope import Meaning, digest_of, geometry_of, meaning_of
from akv.errors import ClosedError, TransportError
from akv.log import log
from akv.prefix.stores import Stores
from akv.protocol.core import Core
from akv.protocol.messages import Profile
from akv.runtime.configuration import Configuration
from akv.runtime.control.sockets import ControlSockets, OperatorHandler
from akv.runtime.peers.copy_threads import CopyThreads
from akv.runtime.peers.driver import Driver
from akv.runtime.peers.paths import Paths, reaches_pages
from akv.runtime.peers.processes import this_process
from akv.runtime.ranks.group import RankInfo, Ranks, ReplicaRanks
from akv.ticket import Endpoint
from akv.transfers.table import TransferTable


class Assembly:
    """The order is: hold the memory, register, use, prove that access has ended, deregister."""

    def __init__(
        self,
        config: Configuration,
        ranks: Ranks | None,
        transfers: TransferTable,
        console: OperatorHandler,
    ) -> None:
        self._config, self._ranks, self._extents = config, ranks, config.cache.memory
        self.prefixes, self.routes = Stores(config, transfers), config.routes
        self._transfers, self._console = transfers, console
        self._hold: KeepAlive | None = None
        self._channel: ControlSockets | None = None
        self._gateways: CopyThreads | None = None
        self._driver: Driver | None = None
        self._waiting: anyio.CancelScope | None = None
        self._closed = anyio.Event()
        self._geometry = geometry_of(config.cache.layout)
        self.replica_ranks: ReplicaRanks | None = None  # once it has started
        self.endpoint: Endpoint | None = None

    @property
    def meaning(self) -> Meaning:
        return meaning_of(
            self._config.scope,
            self.replica_ranks.geometry if self.replica_ranks else self._geometry,
        )

    async def start(self, tasks: TaskGroup) -> Driver:
        config = self._config
        async with self._extents.lock:  # no range comes or goes before the registrar is in place
            if reaches_pages(config.transport, config.cache):
                self._extents.registrars.append(self._register)
            try:
                endpoint = await self._acquire()
            except Exception as error:
                if self._ranks is not None:
                    await self._meet(self._ranks, error)
                raise
            assert self._channel is not None and self._gateways is not None  # noqa: PT018
            transport, paths = config.transport_name, self._gateways.paths
            info = RankInfo.of(endpoint, config)
            replica_ranks = (
                await self._meet(self._ranks, info)
                if self._ranks
                else ReplicaRanks.of({0: info}, 0)
            )
            self.endpoint, self.replica_ranks = endpoint, replica_ranks
            self.prefixes.open(replica_ranks, digest_of(self.meaning))
            profile = Profile(
                incarnation=config.incarnation,
                endpoint=str(endpoint),
                transport=transport,
                meaning=self.meaning,
                layout=config.cache.layout,
                paths=paths.profiles,
                slot_bytes=paths.slot_bytes,
                peer_timeout=float(config.settings.peer_timeout),
                process=self._process,
                replica=replica_ranks.replica,
            )
            fields = {
                "endpoint": profile.endpoint,
                "transport": transport,
                "keys": bool(config.keys),
            }
            log("info", "runtime_started", **fields, digest=digest_of(profile.meaning))
            self.core = Core(profile, config.settings, config.trusted, paths.all, paths.send_slots)
            self._driver = Driver(
                self.core,
                self._transfers,
                self._channel,
                self._gateways,
                config.cache.device,
                tasks,
            )
            return self._driver

    def give_up_waiting(self) -> None:
        """Fail the start, if it waits for other ranks or is going to."""
        self._waiting = self._waiting or anyio.CancelScope()
        self._waiting.cancel()

    async def close(self, *, in_doubt: bool) -> None:
        """Close the peers' side. The stores are closed by themselves."""
        try:
            if self._hold is not None and self._gateways is not None:
                if await self._gateways.close(in_doubt=in_doubt):
                    try:
                        await anyio.to_thread.run_sync(self._gateways.paths.free)
                    except (RuntimeError, MemoryError):  # no thread can be started
                        self._gateways.paths.free()
                    self._hold.release()
                    self._hold = self._gateways = None
                elif not in_doubt:
                    raise TransportError(
                        f"the {self._config.transport_name} transport did not close"
                    )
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

    async def _acquire(self) -> Endpoint:
        config, self._process = self._config, this_process()
        self._channel = ControlSockets(config.settings, config.keys, self._console)
        bound = await self._channel.bind(config.listen, config.advertise)
        try:
            paths = await anyio.to_thread.run_sync(
                Paths, config.transport, config.cache, config.settings
            )
            paths.pages, self._gateways = self._regions(), CopyThreads(paths)
            self._hold = KeepAlive(f"the {config.transport_name} transport", None, self)
            await self._gateways.listen(bound.host.strip("[]"), config.data_port)
            await anyio.to_thread.run_sync(paths.check)
        except Exception as error:
            name = config.transport_name
            cause = str(error) or repr(error)  # a `MemoryError` has no text
            raise TransportError(f"the {name} transport did not start: {cause}") from error
        await self.prefixes.start()
        return Endpoint(config.advertise or bound.host, bound.port, config.incarnation)

    async def _meet(self, ranks: Ranks, own: RankInfo | Exception) -> ReplicaRanks:
        self._waiting = self._waiting or anyio.CancelScope()
        with self._waiting:
            return await ranks._join(own)
        raise ClosedError("the runtime was closed before the other ranks had started")

    def _regions(self) -> list[Region]:
        return [Region(start, stop - start) for start, stop in self._extents.regions()]

    async def _register(self) -> None:
        if (driver := self._driver) is not None and not driver.stopped:
            await driver.register(self._regions())
        if driver is None or driver.stopped:
            await self._closed.wait()
