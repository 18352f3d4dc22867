"""Large transfers: running the contenders in turn, and taking their medians."""

import itertools
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from akv.cli.bench.models import MODELS
from akv.cli.bench.pair import Pair
from akv.cli.bench.workload import WrongBytesError, transfer_bytes
from akv.cli.terminal import progress

START_IN = 0.005  # seconds: long enough for both processes to hear when to start
_WARM_UP_BYTES = 16 << 20
_CONTIGUOUS_BYTES = 64 << 20  # a longer write is no faster


class Contender(NamedTuple):
    """One way to move the drawn pages, whose rate is measured.

    Attributes:
        pair: The two processes in which it runs.
        timer: Moves the pages, given the pair, a request's key and its source. Returns the seconds.
        most_fragments: A limit for a contender that is slow, and no faster for moving more.
    """

    pair: Pair
    timer: Callable[[Pair, str, str], Awaitable[float]]
    most_fragments: int | None = None


class Throughput:
    """Measures akv and bare NIXL on each link, and any `rivals` on the TCP link."""

    def __init__(
        self, pair: Pair, rivals: Mapping[str, Contender], most_bytes: int, *, cuda: bool
    ) -> None:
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
                    # The lag has rounds of its own, since sampling it would slow only akv down.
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
            _, receiver = await self._pair.both("open_link", link=link)
            await self._pair.sender.call("connect_bare", **receiver)
            yield link

    def _total(self, size: int) -> int:
        return min(transfer_bytes(size), self._most_bytes)

    async def _rates(
        self, link: str, shape: int | str, source: str, rounds: int
    ) -> dict[str, float]:
        size = MODELS[shape].fragment_bytes if isinstance(shape, str) else shape
        bare = Contender(self._pair, _time_bare_nixl)
        contenders = {"akv": Contender(self._pair, time_akv), "nixl": bare, "contiguous": bare}
        if link == "tcp":
            contenders |= self._rivals
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(1 + rounds):  # the first connects and warms up, and does not count
            seed = next(self._pair.seeds)
            total = self._total(size) if turn else min(self._total(size), _WARM_UP_BYTES)
            for name in np.roll(list(contenders), turn).tolist():
                pair, timer, most_fragments = contenders[name]
                drawn, most = shape, min(total, most_fragments * size) if most_fragments else total
                if name == "contiguous":
                    drawn = most = min(total, _CONTIGUOUS_BYTES)
                async with pair.checked(name, drawn, most, seed) as moved:
                    seconds = await timer(pair, str(seed), source)
                rates[name].append(moved / seconds / 1e9)
            if self._cuda:
                if (seconds := await self._pair.sender.call("time_copy", size=total)) is None:
                    raise WrongBytesError("a device copy delivered wrong bytes")
                rates.setdefault("copy", []).append(total / seconds / 1e9)
        return {f"{name}_gbps": statistics.median(runs[1:]) for name, runs in rates.items()}


async def _time_bare_nixl(pair: Pair, key: str, source: str) -> float:
    return float((await pair.both("run_bare"))[0])


async def time_akv(pair: Pair, key: str, source: str) -> float:
    if pair.remote:
        await pair.receiver.call("expect_akv", key=key, source=source)
        elapsed = await pair.sender.call("time_akv", key=key, source=source)
        await pair.receiver.call("await_akv")
        return float(elapsed)
    at = time.monotonic() + START_IN
    (sent, _), (asked, arrived) = await pair.both("run_akv", key=key, source=source, at=at)
    return float(arrived - min(sent, asked))
