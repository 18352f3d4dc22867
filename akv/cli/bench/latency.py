"""One-page transfers, alone, many at once, and beside a large one."""

import asyncio
import itertools
import statistics
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import numpy as np

from akv.cli.bench.pair import Pair, on_this_host
from akv.cli.terminal import progress

PAGE_BYTES = 4096
IN_FLIGHT = 128
# The link and the page size of each row of `mixed`. By default, only the last goes in place.
STREAMS = ("local", 4096), ("tcp", 4096), ("tcp", 256 << 10)

ROUND_TRIPS, _ALONE = 50, 25  # in one round
_MOST_SINGLES, _MOST_STREAMS = 1024, 8
QUIET_AFTER = 0.02  # akv's threads poll on after a transfer, which must not slow the baseline


async def measure(pair: Pair, rounds: int, bursts: int, burst: int) -> dict[str, Any]:
    progress("one page at a time, and many")
    trips, alone, rates = list[float](), list[float](), list[float]()
    async with _connected(pair, "local", PAGE_BYTES) as source:
        for _ in range(rounds):
            await asyncio.sleep(QUIET_AFTER)
            trips += (await pair.both("round_trips", count=ROUND_TRIPS))[1]
            times = await _move(pair, "one_by_one", source, PAGE_BYTES, _ALONE)
            alone += itertools.starmap(elapsed, zip(*times, strict=True))
        for _ in range(bursts):
            times = await _move(
                pair, "many_at_once", source, PAGE_BYTES, burst, in_flight=IN_FLIGHT
            )
            rates.append(burst / elapsed(*times))
        path = await pair.path("local")
    seconds, rate, trip = map(statistics.median, (alone, rates, trips))
    return {
        "latency_path": path,
        "latency_ms": 1e3 * seconds,
        "latency_trips": seconds / trip,
        "transfers_per_s": rate,
        "transfers_per_trip": rate * trip,
        "zmq_rtt_ms": 1e3 * trip,
    }


async def beside_a_stream(stream_bytes: int, samples: int) -> list[dict[str, Any]]:
    rows = []
    pool_bytes = stream_bytes + _MOST_SINGLES * max(size for _, size in STREAMS)
    async with on_this_host(pool_bytes=pool_bytes) as pair:
        for link, size in STREAMS:
            progress(f"{link}, single pages of {size} bytes beside a stream")
            async with _connected(pair, link, size) as source:
                alone, _ = await _beside(pair, source, size, 0, samples // 4)
                times, streams = list[float](), list[float]()
                while len(times) < samples and len(streams) < _MOST_STREAMS:
                    more, seconds = await _beside(
                        pair, source, size, stream_bytes // size, _MOST_SINGLES
                    )
                    times += more
                    streams.append(seconds)
                path = await pair.path(link)
            usual, p99 = statistics.median(alone), float(np.percentile(times, 99))
            rows.append(
                {
                    "link": link,
                    "path": path,
                    "page_bytes": size,
                    "stream_bytes": stream_bytes,
                    "stream_gbps": stream_bytes / statistics.median(streams) / 1e9,
                    "samples": len(times),
                    "alone_p50_ms": 1e3 * usual,
                    "p50_ms": 1e3 * statistics.median(times),
                    "p99_ms": 1e3 * p99,
                    "ratio": p99 / usual,
                }
            )
    return rows


async def _beside(
    pair: Pair, source: str, size: int, large: int, small: int
) -> tuple[list[float], float]:
    seed = next(pair.seeds)
    await pair.both("draw", shape=size, total_bytes=(large + small) * size, seed=seed)
    _, (times, seconds) = await pair.both(
        "beside", key=str(seed), source=source, large=large, small=small
    )
    await pair.check("akv", size, first=large + len(times))
    return times, seconds


@asynccontextmanager
async def _connected(pair: Pair, link: str, size: int) -> AsyncIterator[str]:
    """Open runtimes and bare sockets, and warm both up."""
    async with pair.runtimes(link, size) as source:
        await pair.open_sockets()
        await pair.both("round_trips", count=ROUND_TRIPS)
        await _move(pair, "one_by_one", source, size, _ALONE)
        yield source


async def _move(
    pair: Pair, method: str, source: str, size: int, pages: int, **arguments: Any
) -> list[Any]:
    seed = next(pair.seeds)
    async with pair.checked("akv", size, pages * size, seed):
        return await pair.both(method, key=str(seed), source=source, **arguments)


def elapsed(sender: Sequence[float], receiver: Sequence[float]) -> float:
    """Return the seconds from the first of the two calls to the receiver's outcome."""
    return receiver[1] - min(sender[0], receiver[0])
