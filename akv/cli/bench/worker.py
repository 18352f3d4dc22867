"""One of the benchmark's two processes, and its half of the large transfers."""

import asyncio
import time
from typing import Any

import torch

from akv.cli.bench import workload
from akv.cli.bench.baseline import BareNixl
from akv.cli.bench.memory_side import MemorySide
from akv.cli.bench.side import until
from akv.cli.bench.small import LatencySide
from akv.cli.children import serve


class BenchWorker(LatencySide, MemorySide):
    async def open_link(self, link: str) -> dict[str, Any]:
        self._bare = BareNixl(self._memory, link, loopback=self._loopback)
        return {"metadata": self._bare.metadata.hex(), "address": self._bare.address}

    async def connect_bare(self, metadata: str, address: int) -> None:
        self._bare.connect(bytes.fromhex(metadata), address)

    async def run_bare(self) -> float | None:
        if not self._sends:
            self._bare.serve()
            return None
        elapsed = self._bare.write(self._workload)
        self._bare.dismiss()
        return elapsed

    async def time_copy(self, size: int) -> float | None:
        """Return the device's own time for one contiguous copy, or `None` if it went wrong."""
        source = self._memory[:size]
        destination = torch.zeros_like(source)
        before, after = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        before.record()
        destination.copy_(source)
        after.record()
        after.synchronize()
        return before.elapsed_time(after) / 1e3 if torch.equal(destination, source) else None

    async def run_akv(self, key: str, source: str, at: float) -> tuple[float, float]:
        """Call akv at the time `at`. Return the times of the call and of the outcome."""
        called = await until(at)
        await self._start(key, source)
        return called, time.monotonic()

    async def expect_akv(self, key: str, source: str) -> None:
        """Start the receive first, so that the sender can time it. Two hosts share no clock."""
        self._receiving = self._start(key, source)
        await self._runtime.connect(source)

    async def time_akv(self, key: str, source: str) -> float:
        started = time.monotonic()
        await self._start(key, source)
        return time.monotonic() - started

    async def await_akv(self) -> None:
        await self._receiving

    async def sample_lag(self, key: str, source: str) -> list[float]:
        async def transfer() -> None:  # in a task, so that the call itself counts as lag
            await self._start(key, source)

        return await workload.lags_during(asyncio.create_task(transfer()))

    async def idle(self, seconds: float) -> float:
        return await workload.idle_cpu(seconds)


if __name__ == "__main__":
    asyncio.run(serve(BenchWorker()))
