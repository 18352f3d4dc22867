"""Transfers beside a thread that holds the GIL in each process, and beside one that sleeps."""

import statistics
import time
from typing import Any

from akv.cli.bench.models import LLAMA_70B, SHAPES
from akv.cli.bench.pair import Pair, on_this_host
from akv.cli.terminal import progress

TOKENS = 16, 1024

_ENGINE = "akv.cli.bench.engine"
_RECEIVE_IN = 0.01  # by then the send is open
_MODEL = SHAPES[LLAMA_70B]


async def measure(rounds: int) -> list[dict[str, Any]]:
    rows = []
    pool_bytes = 2 * _MODEL.pages_for(max(TOKENS)) * _MODEL.page_bytes
    async with on_this_host(_ENGINE, pool_bytes=pool_bytes) as pair:
        for link in "local", "tcp", "plain":
            progress(f"{link}, beside a thread that holds the GIL")
            async with pair.runtimes(link, LLAMA_70B) as source:
                for tokens in TOKENS:
                    times = await _compare(pair, source, tokens, rounds)
                    row = {"link": link, "path": await pair.path(link), "model": LLAMA_70B}
                    rows.append(row | {"tokens": tokens} | times)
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
    _, *runs = [
        (await move(holds_gil=False), await move(holds_gil=True)) for _ in range(1 + rounds)
    ]
    alone, beside = (1e3 * statistics.median(each) for each in zip(*runs, strict=True))
    return {"alone_ms": alone, "beside_ms": beside, "ratio": beside / alone}
