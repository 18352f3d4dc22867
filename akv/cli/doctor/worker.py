"""One of the doctor's processes. Whatever loads NIXL runs here, where a crash is only a finding."""

import asyncio
import os
import time
from contextlib import AsyncExitStack
from typing import Any

import numpy as np
import torch

import akv
from akv.cli.bench.baseline import BareNixl
from akv.cli.bench.workload import Workload
from akv.cli.children import serve
from akv_nixl.library import bindings

_PAGES, _PAGE_BYTES = 64, 256 << 10
_PATIENCE = 30.0


class Worker:
    def __init__(self) -> None:
        self._exits = AsyncExitStack()

    async def backends(self) -> list[str]:
        nixl = bindings()
        return list(nixl.nixlAgent("akv-doctor", nixl.nixlAgentConfig()).getAvailPlugins())

    async def start(self, device: str, settings: dict[str, Any], **options: Any) -> str:
        self._pages = torch.zeros((_PAGES, 1, _PAGE_BYTES), dtype=torch.uint8, device=device)
        cache = akv.Cache.from_tensors(self._pages, "page token byte")
        scope = akv.Scope(model="doctor", revision="1")
        runtime = akv.Runtime(cache, scope, settings=akv.Settings(**settings), **options)
        self._runtime = await self._exits.enter_async_context(runtime)
        return runtime.endpoint

    async def send(self, source: str) -> None:
        self._pages.copy_(_pattern())
        await self._runtime.send(_ticket(source), range(_PAGES), timeout=_PATIENCE)

    async def receive(self, source: str) -> tuple[str, float]:
        """Return the path that the bytes took, and their rate in GB/s."""
        await self._runtime.connect(source, timeout=_PATIENCE)
        started = time.perf_counter()
        result = await self._runtime.receive(_ticket(source), range(_PAGES), timeout=_PATIENCE)
        elapsed = time.perf_counter() - started
        if not torch.equal(self._pages.cpu(), _pattern()):
            raise ValueError("the bytes that arrived are not those that were sent")
        (path,) = self._runtime.statistics().paths
        return path, result.bytes / elapsed / 1e9

    async def stop(self) -> None:
        await self._exits.aclose()

    async def write_over(self, devices: str, transports: str) -> None:
        """Write from one agent to another with no shared memory, as if they were on two hosts."""
        os.environ.update(UCX_NET_DEVICES=devices, UCX_TLS=transports)
        one, other = (BareNixl(np.zeros(1 << 17, np.uint64), "local") for _ in range(2))
        one.connect(other.metadata, other.address)
        serving = asyncio.ensure_future(asyncio.to_thread(other.serve))
        await asyncio.to_thread(one.write, Workload(1 << 20, *np.zeros((2, 1), np.int64)))
        one.dismiss()
        await serving


def _ticket(source: str) -> akv.Ticket:
    return akv.Ticket("self-test", source=source, tokens=_PAGES)


def _pattern() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (_PAGES, 1, _PAGE_BYTES), generator=generator, dtype=torch.uint8)


if __name__ == "__main__":
    asyncio.run(serve(Worker()))
