"""Large transfers: running the contenders in turn, and taking their medians."""

import itertools
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np

from akv.cli.bench.lineup import Lineup
from akv.cli.bench.models import MODELS
from akv.cli.bench.pair import Pair
from akv.cli.bench.workload import WrongBytesError, transfer_bytes
from akv.cli.terminal import progress

_START_IN = 0.005
_WARM_UP_BYTES = 16 << 20
# Neither is any faster for moving more.
_CONTIGUOUS_BYTES = 64 << 20
_MOONCAKE_FRAGMENTS = 4096


class Race:
    def __init__(self, pair: Pair, rivals: Lineup | None, most_bytes: int, *, cuda: bool) -> None:
        self._pair, self._rivals, self._most_bytes, self._cuda = pair, rivals, most_bytes, cuda
        self._links = ["network"] if pair.remote else ["local"] if cuda else ["local", "tcp"]

    async def fragments(self, sizes: Sequence[int], rounds: int, idle: float) -> dict[str, Any]:
        pair, cases, idling = self._pair, [], []
        lags: tuple[list[float], list[float]] = [], []
        async for link in self._each_link():
            for size in sizes:
                progress(f"{link}, fragments of {size} bytes")
                async with pair.runtimes(link, size) as source:
                    rates = await self._rates(link, size, source, rounds)
                    path = await pair.path(link)
                    cases.append({"link": link, "path": path, "fragment_bytes": size} | rates)
                    # Apart from the timed rounds, where sampling would burden akv alone.
                    for seed in itertools.islice(pair.seeds, rounds // 2):
                        async with pair.checked("akv", size, self._total(size), seed):
                            samples = await pair.both("sample_lag", key=str(seed), source=source)
                        for side, more in zip(lags, samples, strict=True):
                            side += more
                    if size == sizes[-1]:
                        idling += await pair.both("idle", seconds=idle)
        lag = max(float(np.percentile(side, 99)) for side in lags)
        return {"cases": cases, "idle_cpu": max(idling), "loop_lag_p99_ms": 1e3 * lag}

    async def models(self, rounds: int) -> list[dict[str, Any]]:
        cases = []
        async for link in self._each_link():
            for name, model in MODELS.items():
                progress(f"{link}, {name}")
                async with self._pair.runtimes(link, name) as source:
                    rates = await self._rates(link, name, source, rounds)
                    case = {"link": link, "path": await self._pair.path(link), "model": name}
                cases.append(case | {"fragment_bytes": model.fragment_bytes} | rates)
        return cases

    async def _each_link(self) -> AsyncIterator[str]:
        for link in self._links:
            _, card = await self._pair.both("open_link", link=link)
            await self._pair.sender.call("connect_bare", **card)
            yield link

    def _total(self, size: int) -> int:
        return min(transfer_bytes(size), self._most_bytes)

    async def _rates(
        self, link: str, shape: int | str, source: str, rounds: int
    ) -> dict[str, float]:
        size = MODELS[shape].fragment_bytes if isinstance(shape, str) else shape
        pairs = dict.fromkeys(["akv", "nixl", "contiguous"], self._pair)
        if self._rivals and link == "tcp":
            pairs |= dict.fromkeys(self._rivals.names, self._rivals.pair)
        limits = {"contiguous": _CONTIGUOUS_BYTES, "mooncake": _MOONCAKE_FRAGMENTS * size}
        rates: dict[str, list[float]] = {name: [] for name in pairs}
        for turn in range(1 + rounds):  # the first connects and warms up, and does not count
            seed = next(self._pair.seeds)
            total = self._total(size) if turn else min(self._total(size), _WARM_UP_BYTES)
            for name in np.roll(list(pairs), turn).tolist():
                most = min(total, limits.get(name, total))
                drawn = most if name == "contiguous" else shape
                async with pairs[name].checked(name, drawn, most, seed) as moved:
                    seconds = await _time(pairs[name], name, str(seed), source)
                rates[name].append(moved / seconds / 1e9)
            if self._cuda:
                if (seconds := await self._pair.sender.call("time_copy", size=total)) is None:
                    raise WrongBytesError("a device copy delivered wrong bytes")
                rates.setdefault("copy", []).append(total / seconds / 1e9)
        return {f"{name}_gbps": statistics.median(runs[1:]) for name, runs in rates.items()}


async def _time(pair: Pair, name: str, key: str, source: str) -> float:
    if name in ("nixl", "contiguous"):
        return float((await pair.both("run_bare"))[0])
    if pair.remote:
        await pair.receiver.call("expect_akv", key=key, source=source)
        elapsed = await pair.sender.call("time_akv", key=key, source=source)
        await pair.receiver.call("await_akv")
        return float(elapsed)
    at = time.monotonic() + _START_IN
    if name == "akv":
        (sent, _), (asked, arrived) = await pair.both("run_akv", key=key, source=source, at=at)
        return float(arrived - min(sent, asked))
    (sent, written), (asked, arrived) = await pair.both("run_rival", name=name, at=at)
    return float(written - sent if name == "mooncake" else arrived - min(sent, asked))
