"""The tasks that move bytes: writing and scattering. Each reports back to the core."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import anyio
import numpy as np
from anyio.abc import TaskGroup

from akv.backends import Connection, Handle, Ranges, Spans, defer_to_loop
from akv.planning.leg import DESTINATION, SOURCE, Side
from akv.protocol.actions import Allow, InPlace, Scatter, StartWrite
from akv.runtime.copying import Copier
from akv.runtime.gateways import Gateways, Step, describe, pauses

# Planning so many fragments takes less time than starting a task, and than a hop to a thread.
_PLANNED_AT_ONCE, _PLANNED_ON_LOOP = 256, 2048


class _Prepared(NamedTuple):
    ranges: Ranges | None = None
    checksum: bytes = b""
    failure: str | None = None


class Mover:
    def __init__(self, gateways: Gateways, copier: Copier, step: Step, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._gateways = gateways
        self._copier = copier
        self._step = step
        # Threads of our own: each starts its next copy without waiting for a turn of the loop.
        self._sending = ThreadPoolExecutor(1, "akv-gather", defer_to_loop)
        self._receiving = ThreadPoolExecutor(1, "akv-scatter", defer_to_loop)
        self._planning = anyio.Lock()
        self._in_thread = asyncio.get_running_loop().run_in_executor

    def stop(self) -> None:
        """A copy that is running goes on, and the core still counts it as an accessor."""
        for thread in self._sending, self._receiving:
            thread.shutdown(wait=False, cancel_futures=True)

    def write(self, job: StartWrite) -> None:
        light = isinstance(job.target, InPlace) and not job.checked
        fragments = job.leg.estimate_fragments(job.piece) if light else math.inf
        if fragments <= _PLANNED_AT_ONCE:
            self._prepared(job, self._prepare(job))
        elif fragments <= _PLANNED_ON_LOOP:
            self._tasks.start_soon(self._prepare_on_loop, job)
        else:
            self._tasks.start_soon(self._prepare_on_thread, job)

    def spans(self, job: Allow) -> Spans:
        if job.slot is None:
            return job.leg.spans(job.piece, job.pages)
        staging = self._copier.staging
        start = staging.address + job.slot * staging.slot_bytes
        return Spans(*np.array([[start], [job.leg.size(job.piece)]], np.int64))

    async def scatter(self, job: Scatter) -> None:
        def copy() -> bool:
            if job.slot is not None:
                self._copier.scatter(job.leg.rows(DESTINATION, job.piece, job.pages), job.slot)
            return job.checksum is None or job.checksum == self._checksum(DESTINATION, job)

        failure, intact = None, False
        try:
            intact = await self._in_thread(self._receiving, copy)
        except Exception as error:
            failure = describe(error)
        with self._step() as core:
            core.scattered(job.grant, failure, intact=intact)

    def _checksum(self, side: Side, job: StartWrite | Scatter) -> bytes:
        return self._copier.checksum(job.leg.rows(side, job.piece, job.pages))

    async def _submit(self, job: StartWrite, ranges: Ranges, connection: Connection) -> None:
        try:
            handle = await connection.submit(job.grant, ranges)
        except Exception as error:
            with self._step() as core:
                core.write_failed(job.write, describe(error))
            return
        with self._step() as core:
            core.submitted(job.write)
        try:
            await handle.done()
        except Exception as error:
            with self._step() as core:
                core.write_failed(job.write, describe(error))
            await _ask_until_done(handle)
        with self._step() as core:
            core.write_done(job.write)

    async def _prepare_on_loop(self, job: StartWrite) -> None:
        async with self._planning:  # one plan for each turn of the loop, however many wait
            self._prepared(job, self._prepare(job))

    async def _prepare_on_thread(self, job: StartWrite) -> None:
        self._prepared(job, await self._in_thread(self._sending, self._prepare, job))

    def _prepare(self, job: StartWrite) -> _Prepared:
        try:
            checksum = self._checksum(SOURCE, job) if job.checked else b""
            return _Prepared(self._ranges(job), checksum)
        except Exception as error:
            return _Prepared(failure=describe(error))

    def _ranges(self, job: StartWrite) -> Ranges:
        leg, piece, target = job.leg, job.piece, job.target
        if isinstance(target, InPlace):
            return leg.plan(piece, job.pages, target.pages)
        if target.slot is None:
            return leg.pack(piece, job.pages, target.address)
        slot = self._copier.gather(leg.rows(SOURCE, piece, job.pages), target.slot)
        return Ranges(*np.array([[slot], [target.address], [leg.size(piece)]], np.int64))

    def _prepared(self, job: StartWrite, prepared: _Prepared) -> None:
        with self._step() as core:
            if core.may_submit(job.write, prepared.failure, prepared.checksum):
                assert prepared.ranges is not None
                self._gateways.use(job.connection, partial(self._submit, job, prepared.ranges))


async def _ask_until_done(handle: Handle) -> None:
    """Until the outlet closes, only the handle that failed can prove that its write is over."""
    for pause in pauses():
        await anyio.sleep(pause)
        with suppress(Exception):  # the first error has been reported, and proves as little
            await handle.done()
            return
