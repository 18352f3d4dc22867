"""A process that uses akv as an engine does: from a thread that goes on with work of its own."""

import asyncio
import time
from functools import partial
from typing import Any

import akv
from akv.cli.bench.side import SCOPE, BenchSide, until
from akv.cli.children import serve
from benchmarks import gil


class EngineWorker(BenchSide):
    async def move(self, key: str, source: str, at: float, holds_gil: bool) -> float:
        """Send now, or receive at the time `at`. Return the seconds until the outcome was seen.

        This thread looks for it every millisecond, and sleeps or keeps the GIL in between.
        """
        work = gil.hold if holds_gil else partial(time.sleep, 0.001)
        called = await until(0 if self._sends else at)
        transfer = self._blocking.call(lambda _: self._start(key, source))
        with gil.waking_at_once():
            while not transfer.done():
                work()
        seconds = time.monotonic() - called
        transfer.result()
        return seconds

    async def _enter(self, cache: akv.Cache, **options: Any) -> akv.Runtime:
        self._blocking = self._exits.enter_context(akv.BlockingRuntime(cache, SCOPE, **options))
        return self._blocking.call(lambda runtime: runtime)


if __name__ == "__main__":
    asyncio.run(serve(EngineWorker()))
