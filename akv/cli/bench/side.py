"""What every measurement needs in each of the two processes: a pool, and a runtime on it."""

import asyncio
import time
from contextlib import AsyncExitStack
from typing import Any

import numpy as np
import torch

import akv
from akv.cli.bench import workload
from akv.cli.bench.models import MODELS
from akv.cli.hosts import Site

SCOPE = akv.Scope(model="bench", revision="1")


class BenchSide:
    """The sender's or the receiver's half of a benchmark. The command calls its methods.

    A `shape` is either the name of one of `models`, or the size of a page that is one fragment.
    """

    models = MODELS

    def __init__(self) -> None:
        self._exits = AsyncExitStack()

    async def start(
        self,
        sends: bool,
        site: list[Any] | None = None,
        pool_bytes: int = workload.POOL_BYTES,
        device: str = "cpu",
    ) -> None:
        self._sends, self._place = sends, dict[str, Any]()
        self._loopback = site is None or Site(*site).loopback
        if site is not None:
            self._place = Site(*site).options
        self._memory = self._allocate(pool_bytes).to(device)

    async def open_runtime(self, link: str, shape: int | str, **options: Any) -> str:
        if link == "plain":
            options["transport"] = "tcp"
        else:
            options["transport_options"] = {"engine_config": workload.ENGINE_CONFIG[link]}
        self._runtime = await self._enter(self._cache(shape), **options)
        return self._runtime.endpoint

    async def paths(self) -> dict[str, int]:
        return dict(self._runtime.statistics().paths)

    async def close_runtime(self) -> None:
        await self._exits.aclose()

    async def draw(self, shape: int | str, total_bytes: int, seed: int) -> int:
        """Choose the pages to move next, and return their size in bytes."""
        if isinstance(shape, str):
            tables, self._workload = self.models[shape].draw(total_bytes, seed, self._memory.nbytes)
            self._page_tokens = self.models[shape].axes["token"]
        else:
            self._workload = workload.draw(shape, total_bytes, seed, self._memory.nbytes)
            tables, self._page_tokens = list(self._workload[1:]), 1
        self._pages = tables[not self._sends]
        return self._workload.total_bytes

    async def check(self, first: int | None = None) -> bool:
        """Check and clear all that was drawn, or its `first` fragments."""
        size, sources, destinations = self._workload
        moved = workload.Workload(size, sources[:first], destinations[:first])
        right = workload.check_and_clear(self._memory.cpu().numpy().view(np.uint64), moved)
        if self._memory.is_cuda:  # the check has cleared only a copy on the host
            self._memory.zero_()
            torch.cuda.synchronize()
        return right

    def _allocate(self, pool_bytes: int) -> torch.Tensor:
        pool = workload.source_pool(pool_bytes).view(np.uint8)
        if not self._sends:
            pool.fill(0)
        return torch.from_numpy(pool)

    def _cache(self, shape: int | str) -> akv.Cache:
        if isinstance(shape, str):
            return self.models[shape].cache(self._memory, sends=self._sends)
        return akv.Cache.from_tensors(self._memory.view(-1, 1, shape), axes="page token byte")

    async def _enter(self, cache: akv.Cache, **options: Any) -> akv.Runtime:
        runtime = akv.Runtime(cache, SCOPE, **options, **self._place)
        return await self._exits.enter_async_context(runtime)

    def _start(self, key: str, source: str, part: slice = slice(None)) -> akv.Transfer:
        """Start this side's half of a transfer of the drawn pages, or of a part of them."""
        pages = self._pages[part]
        ticket = akv.Ticket(key, source=source, tokens=len(pages) * self._page_tokens)
        return (self._runtime.send if self._sends else self._runtime.receive)(ticket, pages)


async def until(at: float) -> float:
    """Return at the time `at` of the monotonic clock. It spins at the end, as a sleep is late."""
    if (early := at - time.monotonic() - 2 * workload.TICK) > 0:
        await asyncio.sleep(early)
    while (now := time.monotonic()) < at:  # noqa: ASYNC110
        await asyncio.sleep(0)
    return now
