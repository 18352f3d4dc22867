"""A process of the `scale` part: the one runtime that is measured, or many of its peers."""

import asyncio
import resource
import statistics
import time
from collections import Counter

import numpy as np
import psutil

import akv
from akv.cli.bench import workload
from akv.cli.bench.side import BenchSide
from akv.cli.children import serve

PAGE_BYTES = 1024

_CALLS_AT_ONCE = 64  # between two turns of the loop, as an engine's step might make
_PEER = akv.Settings(staging_bytes=128 << 10, slot_bytes=64 << 10, spare_bytes=0)


class ScaleWorker(BenchSide):
    """The peers send, and share one cache. The measured runtime receives."""

    async def open_peers(self, count: int, transport: str) -> list[str]:
        cache = self._cache(PAGE_BYTES)
        self._peers = [
            await self._enter(cache, settings=_PEER, transport=transport) for _ in range(count)
        ]
        return [peer.endpoint for peer in self._peers]

    async def paths(self) -> dict[str, int]:
        runtimes = self._peers if self._sends else [self._runtime]
        return sum((Counter(each.statistics().paths) for each in runtimes), Counter[str]())

    async def offer(self, key: str, count: int) -> None:
        """Open a send of each of the first drawn pages, on the peers in turn."""
        for number, page in enumerate(self._pages[:count]):
            peer = self._peers[number % len(self._peers)]
            peer.send(akv.Ticket(f"{key}-{number}", source=peer.endpoint, tokens=1), [page])

    async def open_receiver(self, most_receives: int, transport: str) -> None:
        settings = akv.Settings(max_receives=max(most_receives, akv.Settings().max_receives))
        self._runtime = await self._enter(
            self._cache(PAGE_BYTES), settings=settings, transport=transport
        )

    async def connect(self, sources: list[str]) -> None:
        self._sources = sources
        for source in sources:
            await self._runtime.connect(source)

    async def take(self, key: str, count: int) -> dict[str, float]:
        """Receive what was offered, one page after another. Return the cost of a transfer."""
        calls, outcomes, cpu = [], [], time.process_time()
        for number in range(count):
            started = time.monotonic()
            transfer = self._receive(key, number)
            calls.append(time.monotonic() - started)
            await transfer
            outcomes.append(time.monotonic() - started)
        return {
            "call_ms": 1e3 * statistics.median(calls),
            "transfer_ms": 1e3 * statistics.median(outcomes),
            "cpu_ms": 1e3 * (time.process_time() - cpu) / count,
        }

    async def wait_for_prefill(self, first: int) -> None:
        """Open a receive that no send answers, for each drawn page from `first` on."""
        self._waiting = []
        for number in range(first, len(self._pages)):
            self._waiting.append(self._receive("waiting", number))
            if number % _CALLS_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def rest(self, seconds: float) -> dict[str, float]:
        """Measure the idle CPU time, and then the lag, since sampling the lag takes CPU time."""
        idle = await workload.idle_cpu(seconds)
        lags = await workload.lags_during(asyncio.create_task(asyncio.sleep(seconds)))
        return {
            "idle_cpu": idle,
            "loop_lag_p99_ms": 1e3 * float(np.percentile(lags, 99)),
            "loop_lag_max_ms": 1e3 * max(lags),
        }

    async def cancel(self) -> None:
        for number, transfer in enumerate(self._waiting):
            if transfer.done():
                transfer.result()  # it was not waiting, so the figures would be void
            transfer.cancel()
            if number % _CALLS_AT_ONCE == 0:
                await asyncio.sleep(0)
        for transfer in self._waiting:
            await transfer.released()

    async def resident_mib(self) -> float:
        return psutil.Process().memory_info().rss / (1 << 20)

    def _receive(self, key: str, number: int) -> akv.Transfer:
        source = self._sources[number % len(self._sources)]
        ticket = akv.Ticket(f"{key}-{number}", source=source, tokens=1)
        return self._runtime.receive(ticket, [self._pages[number]], timeout=3600)


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(serve(ScaleWorker()))
