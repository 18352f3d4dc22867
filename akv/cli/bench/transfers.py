"""Large transfers: running the contenders in turn, and taking their medians."""

import itertools
import statistics
import time
from typing import Any

import numpy as np

from akv.cli.bench.pair import Pair
from akv.cli.bench.workload import POOL_BYTES, transfer_bytes
from akv.cli.terminal import progress

# The most that each moves. One contiguous range is no faster for being longer.
_CONTENDERS = {"akv": POOL_BYTES, "nixl": POOL_BYTES, "contiguous": 64 << 20}
_START_IN = 0.005
_WARM_UP_BYTES = 16 << 20


class Race:
    def __init__(self, pair: Pair, most_bytes: int) -> None:
        self._pair, self._most_bytes = pair, most_bytes
        self._lags: tuple[list[float], list[float]] = [], []

    async def measure(self, sizes: tuple[int, ...], rounds: int, idle: float) -> dict[str, Any]:
        pair, cases, idling = self._pair, [], []
        for link in ["network"] if pair.remote else ["local", "tcp"]:
            _, card = await pair.both("open_link", link=link)
            await pair.sender.call("connect_bare", **card)
            for size in sizes:
                progress(f"{link}, fragments of {size} bytes")
                async with pair.runtimes(link, size) as source:
                    rates = await self._case(size, source, rounds)
                    cases.append({"link": link, "fragment_bytes": size} | rates)
                    if size == sizes[-1]:
                        idling += await pair.both("idle", seconds=idle)
        lag = max(float(np.percentile(lags, 99)) for lags in self._lags)
        return {"cases": cases, "idle_cpu": max(idling), "loop_lag_p99_ms": 1e3 * lag}

    async def _case(self, size: int, source: str, rounds: int) -> dict[str, float]:
        pair, total = self._pair, min(transfer_bytes(size), self._most_bytes)
        rates: dict[str, list[float]] = {name: [] for name in _CONTENDERS}
        for turn in range(1 + rounds):  # the first connects and warms up, and does not count
            seed = next(pair.seeds)
            for name in np.roll(list(_CONTENDERS), turn).tolist():
                moved = min(total, _CONTENDERS[name] if turn else _WARM_UP_BYTES)
                fragment = moved if name == "contiguous" else size
                async with pair.checked(name, fragment, moved, seed):
                    rates[name].append(moved / await self._time(name, str(seed), source) / 1e9)
        # Apart from the timed rounds, where sampling would burden akv and not its rivals.
        for seed in itertools.islice(pair.seeds, rounds // 2):
            async with pair.checked("akv", size, total, seed):
                samples = await pair.both("sample_lag", key=str(seed), source=source)
            for lags, more in zip(self._lags, samples, strict=True):
                lags += more
        return {f"{name}_gbps": statistics.median(runs[1:]) for name, runs in rates.items()}

    async def _time(self, name: str, key: str, source: str) -> float:
        pair = self._pair
        if name != "akv":
            return float((await pair.both("run_bare"))[0])
        if pair.remote:
            await pair.receiver.call("expect_akv", key=key, source=source)
            elapsed = await pair.sender.call("time_akv", key=key, source=source)
            await pair.receiver.call("await_akv")
            return float(elapsed)
        at = time.monotonic() + _START_IN
        (sent, _), (asked, arrived) = await pair.both("run_akv", key=key, source=source, at=at)
        return float(arrived - min(sent, asked))
