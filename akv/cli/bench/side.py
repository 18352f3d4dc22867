"""What every measurement needs in each of the two processes: a pool, and a runtime on it."""

import asyncio
import time
from contextlib import AsyncExitStack
from typing import Any

import torch

import akv
from akv.cli.bench import workload
from akv.registry import Registry


class Side:
    def __init__(self) -> None:
        self._exits = AsyncExitStack()

    async def start(
        self, sends: bool, site: list[Any] | None = None, pool_bytes: int = workload.POOL_BYTES
    ) -> None:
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
        self._pool = workload.source_pool(pool_bytes)
        if not sends:
            self._pool.fill(0)

    async def open_runtime(self, link: str, fragment_bytes: int) -> str:
        self._runtime = await self._enter(self._cache(fragment_bytes), link, akv.Settings())
        return self._runtime.endpoint

    async def close_runtime(self) -> None:
        await self._exits.aclose()

    async def draw(self, fragment_bytes: int, total_bytes: int, seed: int) -> None:
        self._workload = workload.draw(fragment_bytes, total_bytes, seed, self._pool.nbytes)

    async def check(self, first: int | None = None) -> bool:
        """Check and clear all that was drawn, or its `first` fragments."""
        size, sources, destinations = self._workload
        moved = workload.Workload(size, sources[:first], destinations[:first])
        return workload.check_and_clear(self._pool, moved)

    def _cache(self, fragment_bytes: int) -> akv.Cache:
        """View the pool as a cache whose pages are single fragments."""
        tensor = torch.from_numpy(self._pool).view(torch.uint8).view(-1, 1, fragment_bytes)
        return akv.Cache.from_tensors(tensor, axes="page token byte")

    async def _enter(self, cache: akv.Cache, link: str, settings: akv.Settings) -> akv.Runtime:
        runtime = akv.Runtime(
            cache,
            akv.Scope(model="bench", revision="1"),
            settings=settings,
            transport_options={"engine_config": workload.ENGINE_CONFIG[link]},
            **self._place,
        )
        return await self._exits.enter_async_context(runtime)

    def _start(self, key: str, source: str, part: slice = slice(None)) -> akv.Transfer:
        """Start this side's half of a transfer of the drawn pages, or of a part of them."""
        pages = (self._workload.sources if self._sends else self._workload.destinations)[part]
        ticket = akv.Ticket(key, source=source, tokens=len(pages))
        return (self._runtime.send if self._sends else self._runtime.receive)(ticket, pages)


async def until(at: float) -> float:
    """Return at the time `at` of the clock that all processes share, which no sleep can hit."""
    if (early := at - time.monotonic() - 2 * workload.TICK) > 0:
        await asyncio.sleep(early)
    while (now := time.monotonic()) < at:  # noqa: ASYNC110
        await asyncio.sleep(0)
    return now
