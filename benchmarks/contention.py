"""The `gil` part, and the fetches of `stores`: work beside a thread that holds the GIL."""

import statistics
import time
from typing import Any

from akv.cli.bench import stores
from akv.cli.bench.models import LLAMA_70B, MODELS
from akv.cli.bench.pair import Pair, on_this_host
from akv.cli.terminal import progress
from benchmarks import gil

TOKENS = 16, 1024

_ENGINE = "benchmarks.workers.engine"
_RECEIVE_IN = 0.01  # by then the send is open
_MODEL = MODELS[LLAMA_70B]


async def measure(rounds: int) -> list[dict[str, Any]]:
    """Time transfers while a thread in each process holds the GIL, and while it sleeps."""
    rows = []
    pool_bytes = 2 * _MODEL.pages_for(max(TOKENS)) * _MODEL.page_bytes
    async with on_this_host(_ENGINE, pool_bytes=pool_bytes) as pair:
        for link in "local", "tcp", "plain":
            progress(f"{link}, beside a thread that holds the GIL")
            async with pair.runtimes(link, LLAMA_70B) as source:
                for tokens in TOKENS:
                    times = await _compare(pair, source, tokens, rounds)
                    row = {"link": link, "path": await pair.path(link), "model": LLAMA_70B}
                    ratio = times["beside_ms"] / times["alone_ms"]
                    rows.append({**row, "tokens": tokens, **times, "ratio": ratio})
    return rows


async def measure_fetches(total_bytes: int, rounds: int) -> list[dict[str, Any]]:
    """Time fetches from the page cache, with and without a thread that holds the GIL."""
    rows = []
    for shape in stores.SHAPES:
        progress(f"directory, {shape}, beside a thread that holds the GIL")
        with stores.directory_store() as (url, _):
            prompt = stores.StoredPrompt(url, shape, total_bytes)
            async with prompt.runtime:
                await prompt.publish()
                runs = [
                    (await prompt.fetch(), await prompt.fetch(gil.held)) for _ in range(1 + rounds)
                ]
        rows.append({"shape": shape, **_medians(runs)})
    return rows


async def _compare(pair: Pair, source: str, tokens: int, rounds: int) -> dict[str, Any]:
    async def move(*, holds_gil: bool) -> float:
        seed = next(pair.seeds)
        async with pair.checked("akv", LLAMA_70B, size, seed):
            at = time.monotonic() + _RECEIVE_IN
            times = await pair.both(
                "move", key=str(seed), source=source, at=at, holds_gil=holds_gil
            )
        return float(times[1])

    size = _MODEL.pages_for(tokens) * _MODEL.page_bytes
    return _medians(
        [(await move(holds_gil=False), await move(holds_gil=True)) for _ in range(1 + rounds)]
    )


def _medians(runs: list[tuple[float, float]]) -> dict[str, float]:
    """The first run only warms up."""
    alone, beside = (1e3 * statistics.median(each) for each in zip(*runs[1:], strict=True))
    return {"alone_ms": alone, "beside_ms": beside}
