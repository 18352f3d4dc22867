"""The `ceiling` part: how fast akv's own Python could feed a link. No byte really moves."""

import asyncio
import statistics
from typing import Any

from akv.cli.bench.latency import QUIET_AFTER, ROUND_TRIPS, elapsed
from akv.cli.bench.models import LLAMA_70B, MODELS
from akv.cli.bench.pair import Pair, on_this_host
from akv.cli.bench.workload import WrongPathError
from akv.cli.terminal import progress

TOKENS = 8192
CHUNKS = 10, 12  # 320 MiB in slots of 32, where a chunk may stop early at the end of a buffer

_WORKER = "benchmarks.workers.ceiling"
_REQUESTS, _BESIDE_GIL = (
    5,
    1,
)  # requests in each round, alone and beside a thread that holds the GIL
_PAGES = MODELS[LLAMA_70B].pages_for(TOKENS)
_PAGE_BYTES = MODELS[LLAMA_70B].page_bytes
_BYTES = _PAGES * _PAGE_BYTES


async def measure(rounds: int) -> dict[str, Any]:
    progress(f"{TOKENS:,} tokens, when the copies and the link take no time")
    trips, alone, beside = list[float](), list[float](), list[float]()
    async with (
        on_this_host(_WORKER, pool_bytes=_REQUESTS * _BYTES) as pair,
        pair.runtimes("tcp", LLAMA_70B) as source,
    ):
        await pair.open_sockets()
        await pair.both("draw", shape=LLAMA_70B, total_bytes=_PAGE_BYTES, seed=0)
        await pair.both("in_turn", key="first", source=source, pages=1)
        await pair.both("stop_posting")
        for _ in range(1 + rounds):  # the first warms up
            await asyncio.sleep(QUIET_AFTER)
            trips += (await pair.both("round_trips", count=ROUND_TRIPS))[1]
            times, chunks = await _requests(pair, source, _REQUESTS)
            alone += times
            beside += (await _requests(pair, source, _BESIDE_GIL, beside_gil=True))[0]
        path = await pair.path("tcp")
    trip, ms, beside_ms = (
        1e3 * statistics.median(each[len(each) // (1 + rounds) :])
        for each in (trips, alone, beside)
    )
    return {
        "ceiling_trips": ms / trip,
        "ceiling_trips_beside_gil": beside_ms / trip,
        "ceiling": {
            "path": path,
            "bytes": _BYTES,
            "chunks": chunks,
            "ms": ms,
            "beside_gil_ms": beside_ms,
            "zmq_rtt_ms": trip,
        },
    }


async def _requests(
    pair: Pair, source: str, count: int, *, beside_gil: bool = False
) -> tuple[list[float], float]:
    """Move `count` requests. Return the seconds of each, and the number of chunks in a request."""
    seed = next(pair.seeds)
    await pair.both("draw", shape=LLAMA_70B, total_bytes=count * _BYTES, seed=seed)
    times = await pair.both(
        "in_turn", key=str(seed), source=source, pages=_PAGES, beside_gil=beside_gil
    )
    for sizes in await pair.both("chunks"):
        each = len(sizes) / count
        if sum(sizes) != count * _BYTES or not CHUNKS[0] <= each <= CHUNKS[-1]:
            raise WrongPathError(
                f"the ceiling's request must be staged whole in {CHUNKS[0]} to {CHUNKS[-1]} "
                f"chunks, and {sum(sizes) // count} of its {_BYTES} bytes were, in {each:g}"
            )
    return [elapsed(*sides) for sides in zip(*times, strict=True)], each
