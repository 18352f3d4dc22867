"""One of the benchmark's two processes."""

import asyncio
import time
from contextlib import AsyncExitStack
from typing import Any

import numpy as np
import torch

import akv
from akv.cli.bench import workload
from akv.cli.bench.baseline import BareNixl
from akv.cli.children import serve
from akv.registry import Registry


class Worker:
    def __init__(self) -> None:
        self._exits = AsyncExitStack()

    async def start(self, sends: bool, site: list[Any] | None = None) -> None:
        self._sends, self._place = sends, dict[str, Any]()
        self._loopback = site is None or Registry([site[0]]).loopback
        if site is not None:
            host, peer, key, insecure = site
            self._place = {
                "listen": f"tcp://{host}:0",
                "peers": [peer],
                "key": key,
                "insecure": insecure,
            }
        self._pool = workload.source_pool()
        if not sends:
            self._pool.fill(0)

    async def open_link(self, link: str) -> dict[str, Any]:
        self._link = link
        self._bare = BareNixl(self._pool, link, loopback=self._loopback)
        return {"metadata": self._bare.metadata.hex(), "address": self._bare.address}

    async def connect_bare(self, metadata: str, address: int) -> None:
        self._bare.connect(bytes.fromhex(metadata), address)

    async def open_runtime(self, fragment_bytes: int) -> str:
        """View the pool as a cache whose pages are single fragments."""
        tensor = torch.from_numpy(self._pool.view(np.uint8)).view(-1, 1, fragment_bytes)
        runtime = akv.Runtime(
            akv.Cache.from_tensors(tensor, axes="page token byte"),
            akv.Scope(model="bench", revision="1"),
            transport_options={"engine_config": workload.ENGINE_CONFIG[self._link]},
            **self._place,
        )
        self._runtime = await self._exits.enter_async_context(runtime)
        return runtime.endpoint

    async def close_runtime(self) -> None:
        await self._exits.aclose()

    async def draw(self, fragment_bytes: int, total_bytes: int, seed: int) -> None:
        self._workload = workload.draw(fragment_bytes, total_bytes, seed)

    async def run_bare(self) -> float | None:
        if not self._sends:
            self._bare.serve()
            return None
        elapsed = self._bare.write(self._workload)
        self._bare.dismiss()
        return elapsed

    async def run_akv(self, key: str, source: str, at: float) -> tuple[float, float]:
        """Call akv at the time `at` of the clock that both processes share.

        Return the times of the call and of the outcome.
        """
        await asyncio.sleep(at - time.monotonic() - 2 * workload.TICK)
        while (called := time.monotonic()) < at:
            pass
        await self._transfer(key, source)
        return called, time.monotonic()

    async def expect_akv(self, key: str, source: str) -> None:
        """Two hosts share no clock. So the receive is in place first, and the sender times it."""
        self._receiving = asyncio.create_task(self._transfer(key, source))
        await asyncio.sleep(0)
        await self._runtime.connect(source)

    async def time_akv(self, key: str, source: str) -> float:
        started = time.monotonic()
        await self._transfer(key, source)
        return time.monotonic() - started

    async def await_akv(self) -> None:
        await self._receiving

    async def sample_lag(self, key: str, source: str) -> list[float]:
        return await workload.lags_during(asyncio.create_task(self._transfer(key, source)))

    async def check(self) -> bool:
        return workload.check_and_clear(self._pool, self._workload)

    async def idle(self, seconds: float) -> float:
        """Return the share of one core that the whole process uses while it does nothing."""
        cpu, started = time.process_time(), time.monotonic()
        await asyncio.sleep(seconds)
        return (time.process_time() - cpu) / (time.monotonic() - started)

    async def _transfer(self, key: str, source: str) -> None:
        ticket = akv.Ticket(key, source=source, tokens=len(self._workload.sources))
        if self._sends:
            await self._runtime.send(ticket, self._workload.sources)
        else:
            await self._runtime.receive(ticket, self._workload.destinations)


if __name__ == "__main__":
    asyncio.run(serve(Worker()))
