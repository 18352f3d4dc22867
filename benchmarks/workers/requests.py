"""A process of the `cost` part, which moves whole requests one after another."""

import asyncio
import time
from contextlib import nullcontext

from akv.cli.bench.models import LLAMA_70B, MODELS
from akv.cli.bench.side import until
from akv.cli.bench.small import LatencySide
from akv.cli.children import serve
from benchmarks import gil

LLAMA_8B = "Llama-8B, TP8 to TP8"
SHAPES = MODELS | {LLAMA_8B: MODELS[LLAMA_70B]._replace(layers=32)}


class RequestWorker(LatencySide):
    models = SHAPES

    async def in_turn(
        self, key: str, source: str, pages: int, beside_gil: bool = False
    ) -> list[tuple[float, float, float]]:
        """Move the drawn pages as requests of `pages` pages each, one after another.

        Return the times of each call and of its outcome, and the loop's CPU time between the two.
        """
        times = []
        for first in range(0, len(self._pages), pages):
            at = await self._agree_on_a_time()
            with gil.held(since=at) if beside_gil else nullcontext():
                called, cpu = await until(at), time.thread_time()
                await self._start(f"{key}-{first}", source, slice(first, first + pages))
                times.append((called, time.monotonic(), time.thread_time() - cpu))
        return times


if __name__ == "__main__":
    asyncio.run(serve(RequestWorker()))
