"""One-page transfers, alone and many at once, beside a bare ZeroMQ round trip."""

import asyncio
import itertools
import statistics
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from akv.cli.bench.pair import Pair
from akv.cli.terminal import progress

PAGE_BYTES = 4096
IN_FLIGHT = 128

_ROUND_TRIPS, _ALONE = 50, 25  # in one round
_QUIET_AFTER = 0.02  # akv's threads poll on after a transfer, which must not slow the baseline


async def measure(pair: Pair, rounds: int, bursts: int, burst: int) -> dict[str, float]:
    progress("one page at a time, and many")
    trips, alone, rates = list[float](), list[float](), list[float]()
    async with _connected(pair, "local", PAGE_BYTES) as source:
        for _ in range(rounds):
            await asyncio.sleep(_QUIET_AFTER)
            trips += (await pair.both("round_trips", count=_ROUND_TRIPS))[1]
            times = await _move(pair, "one_by_one", source, PAGE_BYTES, _ALONE)
            alone += itertools.starmap(_elapsed, zip(*times, strict=True))
        for _ in range(bursts):
            times = await _move(
                pair, "many_at_once", source, PAGE_BYTES, burst, in_flight=IN_FLIGHT
            )
            rates.append(burst / _elapsed(*times))
    return {
        "latency_ms": 1e3 * statistics.median(alone),
        "transfers_per_s": statistics.median(rates),
        "zmq_rtt_ms": 1e3 * statistics.median(trips),
    }


@asynccontextmanager
async def _connected(pair: Pair, link: str, size: int) -> AsyncIterator[str]:
    """Open runtimes and bare sockets, and warm both up."""
    async with pair.runtimes(link, size) as source:
        await pair.receiver.call("open_socket", address=await pair.sender.call("open_socket"))
        await pair.both("round_trips", count=_ROUND_TRIPS)
        await _move(pair, "one_by_one", source, size, _ALONE)
        yield source


async def _move(
    pair: Pair, method: str, source: str, size: int, pages: int, **arguments: Any
) -> list[Any]:
    seed = next(pair.seeds)
    async with pair.checked("akv", size, pages * size, seed):
        return await pair.both(method, key=str(seed), source=source, **arguments)


def _elapsed(sender: Sequence[float], receiver: Sequence[float]) -> float:
    """From the first of the two calls to the receiver's outcome."""
    return receiver[1] - min(sender[0], receiver[0])
