"""One process's half of the memory tier's benchmark."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import akv
from akv.cache.device import host_memory
from akv.cli.bench.side import BenchSide
from akv.cli.bench.workload import WrongBytesError


class MemorySide(BenchSide):
    _plain: torch.Tensor | None = None

    async def publish(self, seed: int) -> None:
        await self._runtime.publish(self._prompt(seed), self._pages)

    async def time_fetch(self, seed: int, source: str | None = None) -> float:
        """Time a fetch of the drawn pages, with the naming of its prompt."""
        started = time.perf_counter()
        await self._runtime.fetch(self._prompt(seed), self._pages, source=source)
        return time.perf_counter() - started

    async def time_plain_copy(self, size: int, threads: int) -> float:
        """Time one contiguous copy into the pool, from host memory that is pinned beside a GPU."""
        if self._plain is None or len(self._plain) != size:
            self._plain = host_memory(size, self._memory.device)
            self._plain.numpy().fill(1)
        sources, targets = (each.chunk(threads) for each in (self._plain, self._memory[:size]))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(time.sleep, [0.002] * threads))  # this starts the threads
            started = time.perf_counter()
            list((pool.map if threads > 1 else map)(_copy, sources, targets))
            elapsed = time.perf_counter() - started
        if not self._memory[:size].cpu().numpy().all():
            raise WrongBytesError("a plain copy delivered wrong bytes")
        self._clear()
        return elapsed

    def _prompt(self, seed: int) -> akv.Prompt:
        return akv.Prompt(np.arange(len(self._pages) * self._page_tokens), salt=str(seed))

    def _clear(self) -> None:
        if self._memory.is_cuda:
            self._memory.zero_()
            torch.cuda.synchronize()
        else:  # torch's threads would go on spinning during the next timed run
            self._memory.numpy().fill(0)


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    if target.is_cuda:
        target.copy_(source)  # it returns when the copy has ended
    else:
        np.copyto(target.numpy(), source.numpy())
