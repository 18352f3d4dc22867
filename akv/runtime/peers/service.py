"""The half of a runtime that talks to peers: opening it, draining it and closing it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from akv.backends import Region
from akv.cache.keepalive import KeepAlive
from akv.cache.loops import check_on_loop
from akv.cache.scope import Meaning
from akv.errors import ClosedError, TransportError
from akv.log import log
from akv.outcomes import Held, held_fields
from akv.protocol.core import Core
from akv.protocol.messages import Profile, Replica
from akv.runtime.configuration import Configuration
from akv.runtime.control.sockets import ControlSockets
from akv.runtime.peers.admission import Admission
from akv.runtime.peers.copy_threads import CopyThreads
from akv.runtime.peers.driver import Driver
from akv.runtime.peers.paths import Paths, reaches_pages
from akv.runtime.peers.processes import this_process
from akv.ticket import Endpoint
from akv.transfers.table import TransferTable

_BETWEEN_CHANGES = 0.5  # seconds between two registrations, while transfers are open


class PeerService:
    """Owns the copy threads, the staging slots and the protocol core for one cache.

    The cache and the slots are kept alive before a transport registers them. They are let go only
    after every inlet and outlet has closed, and never if a peer may still write to them.
    """

    def __init__(
        self, config: Configuration, transfers: TransferTable, sockets: ControlSockets
    ) -> None:
        self._config, self._transfers, self._memory = config, transfers, config.cache.memory
        self.loop = asyncio.get_running_loop()
        self.admission = Admission(transfers, self.driver, checked=config.settings.checksum)
        self.core: Core | None = None  # it is set once the service has started
        self.failure: Exception | None = None
        self._sockets = sockets
        self._keepalive: KeepAlive | None = None
        self._copy_threads: CopyThreads | None = None
        self._driver: Driver | None = None
        self._left_held: tuple[Held, ...] = ()  # what was in quarantine when the driver stopped
        self._stopped, self._closed = anyio.Event(), anyio.Event()
        self._next_change_at = 0.0

    async def run(self, body: Callable[[TaskGroup], Awaitable[None]]) -> None:
        """Give `body` a task group to `open` and `serve` in. When it ends, stop and close all.

        An error is not raised, and is left in `failure`.
        """
        try:
            await self._run(body)
        except Exception as error:
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]
            self.failure = error

    async def _run(self, body: Callable[[TaskGroup], Awaitable[None]]) -> None:
        driver = None
        try:
            async with anyio.create_task_group() as tasks:
                try:
                    await body(tasks)
                finally:
                    driver, self._driver = self._driver, None
                tasks.cancel_scope.cancel()
            if driver is not None:
                driver.repeat_all()
        finally:
            try:
                if driver is not None:
                    driver.stop()
                    self._left_held = driver.core.held()
            finally:
                await self._close()

    async def open(self, bound: Endpoint) -> Endpoint:
        """Allocate the slots, and listen for senders. The caller holds the lock on the memory.

        Args:
            bound: Where the control sockets listen.
        """
        config = self._config
        if reaches_pages(config.transport, config.cache):
            self._memory.registrars.append(self._register)
        self._process = this_process()
        try:
            paths = await anyio.to_thread.run_sync(
                Paths, config.transport, config.cache, config.settings
            )
            paths.pages, self._copy_threads = self._regions(), CopyThreads(paths)
            self._keepalive = KeepAlive(self)
            if not bound.memory:  # a memory tier only sends
                await self._copy_threads.listen(bound.bare_host, config.data_port)
            await anyio.to_thread.run_sync(paths.check)
        except Exception as error:
            name = config.transport_name
            cause = str(error) or repr(error)  # a `MemoryError` has no text
            raise TransportError(f"the {name} transport did not start: {cause}") from error
        return bound._replace(host=config.advertise or bound.host, incarnation=config.incarnation)

    def serve(
        self, tasks: TaskGroup, endpoint: Endpoint, meaning: Meaning, replica: Replica
    ) -> None:
        """Start the protocol core, now that the ranks have agreed on what they serve."""
        assert self._copy_threads is not None
        config, paths = self._config, self._copy_threads.paths
        profile = Profile(
            incarnation=config.incarnation,
            endpoint=str(endpoint),
            transport=config.transport_name,
            meaning=meaning,
            layout=config.cache.layout,
            paths=paths.profiles,
            slot_bytes=paths.slot_bytes,
            peer_timeout=float(config.settings.peer_timeout),
            process=self._process,
            replica=replica,
        )
        self.core = core = Core(
            profile, config.settings, config.trusted, paths.all, paths.send_slots
        )
        self._driver = Driver(core, self._transfers, self._sockets, self._copy_threads, tasks)

    @property
    def serving(self) -> bool:
        return self._driver is not None

    def driver(self) -> Driver:
        """Return the driver, or raise if the service has stopped or this is not its loop."""
        if self._driver is None:
            raise ClosedError("the runtime has drained and closed") from self.failure
        check_on_loop(self.loop)
        return self._driver

    def held(self) -> tuple[Held, ...]:
        return self._driver.core.at(self.loop.time()).held() if self._driver else self._left_held

    async def settle(self) -> None:
        """If the service is stopping, wait until `held` lists all that it leaves in quarantine."""
        if self.core is not None and self._driver is None:
            await self._stopped.wait()

    def start_drain(
        self, timeout: float, fetches: Callable[[], Awaitable[None]], on_done: Callable[[], None]
    ) -> None:
        """Let open transfers finish, fence the rest, and revoke what peers do not answer for.

        Args:
            fetches: Waits for the fetches that may still start a receive.
        """

        async def drain(driver: Driver) -> None:
            try:
                with anyio.move_on_after(timeout):
                    await fetches()
                    await driver.until(lambda: driver.core.idle)
                await self._end_transfers(driver)
            finally:
                on_done()

        if self._driver is None:
            on_done()
        else:
            with self._driver.step() as core:
                core.drain()
            self._driver.spawn(partial(drain, self._driver))

    async def _end_transfers(self, driver: Driver) -> None:
        core, settings = driver.core, self._config.settings
        closed = False
        while not closed:
            with driver.step():
                closed = core.close()
            await anyio.lowlevel.checkpoint()  # this lets the flush run
        await driver.until(lambda: core.quiet, settings.fence_timeout)
        if core.held():  # the rotations that will revoke it have started by now
            with anyio.move_on_after(settings.rotation_timeout):
                await driver.until(lambda: not core.held())
                await driver.until(lambda: core.quiet, settings.fence_timeout)
        await self._sockets.catch_up()  # a report may have come while the loop was stalled

    async def _close(self) -> None:
        """Close the transport and free the slots. If any memory is held, keep both for good."""
        self._left_held += self._transfers.fail_peer_transfers(self._left_held)
        self._stopped.set()
        for held in self._left_held:
            log("warning", "memory_held", **held_fields(held))
        in_doubt = bool(self._left_held)
        try:
            if self._keepalive is not None and self._copy_threads is not None:
                if await self._copy_threads.close(in_doubt=in_doubt):
                    try:
                        await anyio.to_thread.run_sync(self._copy_threads.paths.free)
                    except (RuntimeError, MemoryError):  # no thread could be started
                        self._copy_threads.paths.free()
                    self._keepalive.release()
                    self._keepalive = self._copy_threads = None
                elif not in_doubt:
                    name = self._config.transport_name
                    raise TransportError(f"the {name} transport did not close")
        finally:
            if self._keepalive is not None:
                self._keepalive.keep_for_good()
                self._memory.abandon()
            if self._register in self._memory.registrars:
                self._memory.registrars.remove(self._register)
            self._closed.set()

    def _regions(self) -> list[Region]:
        return [Region(start, stop - start) for start, stop in self._memory.regions()]

    async def _register(self) -> None:
        """Follow a cache that has grown or shrunk. Return once the old regions are deregistered."""
        if (driver := self._driver) is not None:
            await self._replace_gateways(driver, self._regions())
        if driver is None or driver.stopped:
            await self._closed.wait()

    async def _replace_gateways(self, driver: Driver, regions: list[Region]) -> None:
        # Without a pause, a series of changes would retire each connection before its first write.
        pause = self._next_change_at - anyio.current_time()
        await driver.until(lambda: driver.stopped or driver.core.idle, pause)
        if not driver.stopped and self._copy_threads is not None:
            self._copy_threads.paths.pages = regions
            with driver.step() as core:
                core.renew()
            await driver.until(lambda: driver.stopped or core.renewed)
            self._next_change_at = anyio.current_time() + _BETWEEN_CHANGES
