"""One of a qualification's processes, and its part in the faults and in the rates."""

import asyncio
import gc
import os
import signal
import time
from contextlib import suppress
from typing import Any

import numpy as np
import torch

import akv.api  # noqa: F401 - so that the fork server imports it for all workers
from akv.backends import Region
from akv.cli.bench.baseline import BareNixl
from akv.cli.bench.workload import Workload
from akv.cli.qualify import baseline, memory
from akv.cli.qualify.marks import Mark
from akv.cli.qualify.records import Comparison, Host, Progress, Return, Strays
from akv.cli.qualify.side import QualifySide, until
from akv.cli.qualify.tap import TAP

_TICK = 0.002


class QualifyWorker(QualifySide):
    async def configure(self, setup: list[Any]) -> Host:
        gc.freeze()  # or a full collection would stall it to walk all of torch's objects
        torch.set_num_threads(1)  # its threads spin, which would starve the other workers
        return await super().configure(setup)

    async def allocate(self, site: list[Any], mib: int, limits: list[float]) -> None:
        await super().allocate(site, mib, limits)
        if self._setup.transport == "nixl":
            with suppress(ImportError):  # the runtime will say so, with a remedy
                baseline.record_backends()

    # Halfway.

    async def halfway(self) -> Progress:
        """Wait until the send is held, or cannot be."""
        progress = TAP.gate.progress

        def decided() -> bool:
            return progress.held or progress.posted >= progress.size or self._transfer.done()

        await until(decided, self._limits.step)
        return progress

    async def landed(self, mark: int) -> int:
        """Wait for the first bytes of an open receive to be in its pages, and count them."""
        deadline = time.monotonic() + self._limits.step
        while not self._transfer.done() and time.monotonic() < deadline:
            if found := await asyncio.to_thread(memory.count, self._pool, Mark(mark)):
                return found
            await asyncio.sleep(_TICK)
        return 0

    async def go_on(self) -> None:
        TAP.gate.open()

    # The faults. The host that listens does not accept these two calls.

    async def freeze(self) -> bool:
        """Stop this process. After the thaw, return whether a held write has been posted.

        The loop then stays blocked for a while, which is the worst order for the threads to wake
        in: the copy threads go on as if nothing had happened, before the loop hears any news.
        """
        os.kill(os.getpid(), signal.SIGSTOP)
        gate, deadline = TAP.gate, time.monotonic() + self._limits.step
        gate.open()
        while self._sends and not gate.passed and time.monotonic() < deadline:
            time.sleep(_TICK)  # noqa: ASYNC251
        time.sleep(self._limits.quiet)  # noqa: ASYNC251
        return self._sends and gate.passed

    async def die(self) -> None:
        """Post the held write, and be killed right behind it."""
        TAP.gate.fatal = True
        TAP.gate.open()
        await asyncio.sleep(self._limits.step)

    # Getting memory back.

    async def write_on(self) -> Progress:
        """Let the held write go, and return when the last is posted or when no more can be."""
        (gate := TAP.gate).open()

        def spent() -> bool:
            stalled = time.monotonic() > gate.moved_at + self._limits.quiet
            return gate.passed and (stalled or gate.progress.posted >= gate.progress.size)

        await until(spent, self._limits.step + self._limits.quiet)
        self._transfer.cancel()
        now = gate.progress
        return Progress(now.size, now.staged, now.posted, now.pending, now.held)

    async def take_back(self, writer_lives: bool) -> Return:
        """Cancel the transfer, and wait for its pages and its slots."""
        began, patience = time.monotonic(), self._limits.release
        self._transfer.cancel()
        seconds, awaits_writer = None, TAP.awaits_writer and writer_lives and not self._sends
        if await until(self._transfer.is_released, patience):
            await self._following
            seconds = max(0.0, self._released_at - began)
            if not awaits_writer:
                await until(lambda: not self._runtime.held(), patience)
        return Return(seconds, [str(each) for each in self._runtime.held()], awaits_writer)

    async def still_held(self) -> list[str]:
        await until(lambda: not self._runtime.held(), self._limits.release)
        return [str(each) for each in self._runtime.held()]

    async def reuse_slots(self) -> None:
        """Overwrite the slots, as other requests would. No transfer may be open, and none held."""
        mark = Mark.OVERWRITTEN if self._sends else Mark.BLANK
        for slots in self._slots():
            await asyncio.to_thread(memory.fill, slots, mark)

    async def strays(self, mark: int, slots: bool) -> Strays:
        """Give bytes with this mark a while to arrive, and count them."""
        await asyncio.sleep(self._limits.quiet)
        places = [self._pool, *self._slots()] if slots else [self._pool]
        found = [await asyncio.to_thread(memory.count, each, Mark(mark)) for each in places]
        return Strays(found[0], sum(found[1:]))

    def _slots(self) -> list[torch.Tensor]:
        """Return the path's slots for this side's direction. Shared slots are never reused."""
        device = self._device if TAP.memory == self._device.type else torch.device("cpu")
        regions = list(TAP.sending if self._sends else TAP.receiving)
        return [memory.view(each, device) for each in regions if not self._has_pages(each)]

    def _has_pages(self, region: Region) -> bool:
        start = self._pool.data_ptr()
        return region.address < start + self._pool.nbytes and start < region.address + region.length

    # Bare NIXL. Its calls block, so they are made while no runtime is open.

    async def open_bare(self) -> dict[str, Any]:
        """Return what the writer needs for `connect_bare`."""
        transport, host, on_host = self._setup.transport, self._site.host, not self._pool.is_cuda
        try:
            backend = baseline.backend_like(TAP.path, transport, host, on_host=on_host)
            self._bare = BareNixl(
                self._pool, "qualify", backend=backend, patience=self._limits.step
            )
        except ImportError:
            raise ValueError("NIXL is not installed") from None
        bare = self._bare
        return {"metadata": bare.metadata.hex(), "address": bare.address, "gpu": bare.gpu}

    async def connect_bare(self, metadata: str, address: int, gpu: int | None) -> None:
        """The first write connects, since libfabric needs the receiver to make progress for it."""
        self._unconnected: tuple[bytes, int] | None = bytes.fromhex(metadata), address
        self._bare.aim_at(gpu)

    async def write_bare(self, contiguous: bool) -> float:
        """Return the seconds that the drawn fragments take, or one range of their size."""
        if self._unconnected:
            self._bare.connect(*self._unconnected)
            self._unconnected = None
        seconds = self._bare.write(self._bare_workload(contiguous))
        self._bare.dismiss()
        return seconds

    async def receive_bare(self, contiguous: bool, mark: int) -> Comparison:
        self._bare.serve()
        return memory.compare(self._pool, self._bare_workload(contiguous), Mark(mark))

    async def close_bare(self) -> None:
        del self._bare

    def _bare_workload(self, contiguous: bool) -> Workload:
        first = np.zeros(1, np.int64)
        return Workload(self._moved.total_bytes, first, first) if contiguous else self._moved
