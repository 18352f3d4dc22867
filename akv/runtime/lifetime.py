"""The one task that a runtime starts on the host's loop, and under which all its others run."""

import asyncio
import contextvars
from functools import partial

import anyio

from akv.errors import MemoryHeldError
from akv.log import log
from akv.protocol.request import Held, held_fields
from akv.runtime.assembly import Assembly
from akv.runtime.peers.driver import Driver
from akv.settings import Settings
from akv.transfers.table import TransferTable


class Lifetime:
    """Starts, serves, drains and closes.

    This is a task of its own and not a task group in the caller's: a group there would cancel the
    runtime along with the caller, just when fences have to be sent and answered.
    """

    def __init__(self, assembly: Assembly, transfers: TransferTable, settings: Settings) -> None:
        self.driver: Driver | None = None  # while it serves
        self.held: tuple[Held, ...] = ()  # once it has closed
        self.error: BaseException | None = None
        self.clean = False  # every backend has shut down, and returned all that it was lent
        self.loop = asyncio.get_running_loop()
        self._assembly = assembly
        self._transfers = transfers
        self._settings = settings
        self._started = anyio.Event()
        self._stop = anyio.Event()
        self._task = self.loop.create_task(self._run(), name="akv", context=contextvars.Context())

    async def started(self) -> None:
        try:
            await self._started.wait()
        except asyncio.CancelledError:
            await self.close(0)
            raise
        if self.error is not None:
            raise self.error

    async def drain(self, timeout: float) -> None:
        await self._start_drain(timeout, then_stop=False).wait()
        await self._assembly.prefixes.drained()

    async def close(self, timeout: float) -> None:
        """Drain and close. A cancellation cuts the draining short, and waits for the rest."""
        self._assembly.give_up_waiting()
        self._start_drain(timeout, then_stop=True)
        try:
            await asyncio.wait([self._task])  # unlike awaiting the task, this never cancels it
        except asyncio.CancelledError:
            self._start_drain(0, then_stop=True)
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self._task])
            raise

    def _start_drain(self, timeout: float, *, then_stop: bool) -> anyio.Event:
        drained = anyio.Event()
        self._assembly.prefixes.drain(timeout)

        def finish() -> None:
            drained.set()
            if then_stop:
                self._stop.set()

        async def drain(driver: Driver) -> None:
            try:
                await driver.drain(timeout, self._settings)
            finally:
                finish()

        if self.driver is None:
            finish()
        else:
            with self.driver.step() as core:
                core.drain()
            self.driver.spawn(partial(drain, self.driver))
        return drained

    async def _run(self) -> None:
        try:
            await self._run_peers()
            if self._started.is_set():
                await self._stop.wait()  # if the peers' side has failed, the stores serve on
        finally:
            try:
                await self._close_stores()
            finally:
                self._started.set()

    async def _close_stores(self) -> None:
        prefixes = self._assembly.prefixes
        if not self._stop.is_set():
            prefixes.drain(0)
        await prefixes.close()
        for held in prefixes.held():
            log("warning", "memory_held", **held_fields(held))
        if prefixes.unclosed and not prefixes.held():
            self.error = self.error or MemoryHeldError(
                f"the stores {prefixes.unclosed} did not close"
            )
        self.clean = not (self.error or self.held or prefixes.unclosed)
        log("info", "runtime_closed", clean=self.clean)

    async def _run_peers(self) -> None:
        try:
            try:
                await self._serve()
            finally:
                await self._close()
        except Exception as error:
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]
            self.error = error
            if self._started.is_set():
                log("error", "runtime_failed", error=repr(error))

    async def _serve(self) -> None:
        driver = None
        try:
            async with anyio.create_task_group() as tasks:
                self.driver = driver = await self._assembly.start(tasks)
                self._started.set()
                try:
                    await self._stop.wait()
                finally:
                    self.driver = None
                tasks.cancel_scope.cancel()
            assert driver is not None
            driver.repeat_all()
        finally:
            if driver is not None:
                driver.stop()
                self.held = driver.core.held()

    async def _close(self) -> None:
        self.held += self._transfers.strand(reported=self.held)
        for held in self.held:
            log("warning", "memory_held", **held_fields(held))
        await self._assembly.close(in_doubt=bool(self.held))
