"""The `cost` part: the CPU time that the two event loops spend on a long request, and on a page."""

import statistics
from typing import Any

from akv.cli.bench.models import LLAMA_70B
from akv.cli.bench.pair import Pair, on_this_host
from akv.cli.terminal import progress
from benchmarks.workers.requests import LLAMA_8B, SHAPES

# 128,000 tokens of the larger model would take 5 GiB on each side. The smaller one takes 2.
REQUESTS = (LLAMA_70B, 8192), (LLAMA_8B, 128_000)

_WORKER = "benchmarks.workers.requests"
_SINGLES = 8  # one-page transfers in each round


async def measure(rounds: int) -> list[dict[str, Any]]:
    rows = []
    for name, tokens in REQUESTS:
        pages, page_bytes = SHAPES[name].pages_for(tokens), SHAPES[name].page_bytes
        async with on_this_host(_WORKER, pool_bytes=(pages + _SINGLES) * page_bytes) as pair:
            for link in "local", "tcp":
                progress(f"{link}, the loops' time for {tokens:,} tokens of {name}")
                row = {"link": link, "model": name, "tokens": tokens, "bytes": pages * page_bytes}
                rows.append(row | await _compare(pair, link, name, pages, rounds))
    return rows


async def _compare(pair: Pair, link: str, name: str, pages: int, rounds: int) -> dict[str, Any]:
    async def spent(count: int, pages: int) -> list[float]:
        seed = next(pair.seeds)
        async with pair.checked("akv", name, count * pages * SHAPES[name].page_bytes, seed):
            sides = await pair.both("in_turn", key=str(seed), source=source, pages=pages)
        return [1e3 * (ours[2] + theirs[2]) for ours, theirs in zip(*sides, strict=True)]

    async with pair.runtimes(link, name) as source:
        await pair.open_sockets()
        _, *runs = [(await spent(_SINGLES, 1), await spent(1, pages)) for _ in range(1 + rounds)]
        path = await pair.path(link)
    page_ms = statistics.median(ms for singles, _ in runs for ms in singles)
    request_ms = statistics.median(ms for _, (ms,) in runs)
    return {
        "path": path,
        "page_ms": page_ms,
        "request_ms": request_ms,
        "ratio": request_ms / page_ms,
    }
