"""What every contender moves: fragments at random places in two pools."""

import asyncio
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

POOL_BYTES = 256 << 20
# UCX's settings for each link. "network" forbids shared memory, in case one host plays both.
# One more link, "plain", is akv's own TCP transport.
ENGINE_CONFIG = {"local": "", "tcp": "TLS=tcp", "network": "TLS=^sm"}

TICK = 0.001

_CHECKED_AT_ONCE = 1 << 20

Pool = NDArray[np.uint64]


class WrongBytesError(Exception):
    """A contender delivered other bytes than it was given."""


class WrongPathError(Exception):
    """The bytes did not go the way that the figure is meant to show."""


class Workload(NamedTuple):
    """The fragments to move. Their places in the two pools are counted in fragments."""

    fragment_bytes: int
    sources: NDArray[np.int64]
    destinations: NDArray[np.int64]

    @property
    def total_bytes(self) -> int:
        return self.fragment_bytes * len(self.sources)


async def lags_during(work: asyncio.Future[Any]) -> list[float]:
    """Return how late each of a row of short sleeps ended, until `work` was done."""
    lags = []
    while not work.done():
        due = time.monotonic() + TICK
        await asyncio.sleep(TICK)
        lags.append(time.monotonic() - due)
    await work
    return lags


async def idle_cpu(seconds: float) -> float:
    """Return the share of one core that the whole process uses while it does nothing."""
    cpu, started = time.process_time(), time.monotonic()
    await asyncio.sleep(seconds)
    return (time.process_time() - cpu) / (time.monotonic() - started)


def transfer_bytes(fragment_bytes: int) -> int:
    """Return the pool's size, or less if bare NIXL would need seconds for so many fragments."""
    return min(POOL_BYTES, fragment_bytes * (32768 if fragment_bytes < 4096 else 16384))


def draw(
    fragment_bytes: int, total_bytes: int, seed: int, pool_bytes: int = POOL_BYTES
) -> Workload:
    """Choose fragments at random. Both processes get the same ones from the same seed."""
    rng, places = np.random.default_rng(seed), pool_bytes // fragment_bytes
    count = total_bytes // fragment_bytes
    return Workload(fragment_bytes, *(rng.choice(places, count, replace=False) for _ in range(2)))


def source_pool(pool_bytes: int = POOL_BYTES) -> Pool:
    """Each word holds its own position, plus one so that none is zero."""
    return np.arange(1, pool_bytes // 8 + 1, dtype=np.uint64)


def check_and_clear(pool: Pool, workload: Workload) -> bool:
    """Whether every word arrived in its place. Zero them, so that the next run must bring them."""
    row_bytes = min(workload.fragment_bytes, _CHECKED_AT_ONCE)
    split, words = workload.fragment_bytes // row_bytes, row_bytes // 8
    sources, destinations = (
        (places[:, None] * split + np.arange(split)).ravel() for places in workload[1:]
    )
    rows = pool.view(np.int64)[: len(pool) // words * words].reshape(-1, words)
    within = np.arange(1, words + 1)
    right, step = True, _CHECKED_AT_ONCE // row_bytes
    for start in range(0, len(sources), step):
        here = slice(start, start + step)
        arrived = rows[destinations[here]]
        arrived -= within
        right &= bool((arrived == sources[here, None] * words).all())
        rows[destinations[here]] = 0
    return right
