"""The tasks that move bytes: writing and scattering. Each reports back to the core."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import anyio
import numpy as np

from akv.backends import Connection, Handle, Ranges, Spans, defer_to_loop
from akv.planning.leg import DESTINATION, SOURCE, Side
from akv.protocol.actions import Allow, InPlace, Scatter, StartWrite
from akv.runtime.copying import Copier
from akv.runtime.gateways import Gateways, Step, describe, pauses

_INLINE_FRAGMENTS = 2048  # planning these takes less time than a hop to a thread


class Mover:
    def __init__(self, gateways: Gateways, copier: Copier, step: Step) -> None:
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

    async def write(self, job: StartWrite) -> None:
        ranges, failure, checksum = None, None, b""
        try:
            if job.checked:
                checksum = await self._in_thread(self._sending, self._checksum, SOURCE, job)
            ranges = await self._prepare(job)
        except Exception as error:
            failure = describe(error)
        with self._step() as core:
            if core.may_submit(job.write, failure, checksum):
                assert ranges is not None
                self._gateways.use(job.connection, partial(self._submit, job, ranges))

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

    async def _prepare(self, job: StartWrite) -> Ranges:
        leg, piece, target = job.leg, job.piece, job.target

        def prepare() -> Ranges:
            if isinstance(target, InPlace):
                return leg.plan(piece, job.pages, target.pages)
            if target.slot is None:
                return leg.pack(piece, job.pages, target.address)
            slot = self._copier.gather(leg.rows(SOURCE, piece, job.pages), target.slot)
            return Ranges(*np.array([[slot], [target.address], [leg.size(piece)]], np.int64))

        if isinstance(target, InPlace) and leg.estimate_fragments(piece) <= _INLINE_FRAGMENTS:
            async with self._planning:  # one plan for each turn of the loop, however many wait
                return prepare()
        return await self._in_thread(self._sending, prepare)


async def _ask_until_done(handle: Handle) -> None:
    """Until the outlet closes, only the handle that failed can prove that its write is over."""
    for pause in pauses():
        await anyio.sleep(pause)
        with suppress(Exception):  # the first error has been reported, and proves as little
            await handle.done()
            return
