"""Running the contenders in turn, and reporting their medians."""

import itertools
import os
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import numpy as np

from akv.cli.bench import planning, stores
from akv.cli.bench.remote import WORKER, Remote, connect
from akv.cli.bench.report import lines
from akv.cli.bench.workload import POOL_BYTES, WrongBytesError, transfer_bytes
from akv.cli.children import Child, spawn, together
from akv.cli.terminal import print_json, progress

PARTS = "transfers", "planning", "stores"
KiB = 1024
QUICK = (256, 4 * KiB, 32 * KiB, 256 * KiB), 5, 1.0  # sizes, rounds, seconds of idling
FULL = (256, KiB, 4 * KiB, 16 * KiB, 32 * KiB, 256 * KiB), 15, 10.0
PLANNING = (128_000, 3), (1_280_000, 3)  # tokens, rounds

# The most that each moves. One contiguous range is no faster for being longer.
_CONTENDERS = {"akv": POOL_BYTES, "nixl": POOL_BYTES, "contiguous": 64 << 20}
_START_IN = 0.005
_WARM_UP_BYTES = 16 << 20


class Peer(NamedTuple):
    """A host that runs `akv bench --listen`."""

    address: str
    key: str | None
    insecure: bool


class Bench:
    def __init__(self, sender: Child, receiver: Child | Remote, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._sender, self._receiver = sender, receiver
        self._seeds = itertools.count()
        self._lags: tuple[list[float], list[float]] = [], []

    async def measure(self, sizes: tuple[int, ...], rounds: int, idle: float) -> dict[str, Any]:
        cases, idling = [], []
        for link in ["network"] if isinstance(self._receiver, Remote) else ["local", "tcp"]:
            _, card = await self._both("open_link", link=link)
            await self._sender.call("connect_bare", **card)
            for size in sizes:
                progress(f"{link}, fragments of {size} bytes")
                source, _ = await self._both("open_runtime", fragment_bytes=size)
                rates = await self._case(size, source, rounds)
                cases.append({"link": link, "fragment_bytes": size} | rates)
                if size == sizes[-1]:
                    idling += await self._both("idle", seconds=idle)
                await self._both("close_runtime")
        lag = max(float(np.percentile(lags, 99)) for lags in self._lags)
        return {"cases": cases, "idle_cpu": max(idling), "loop_lag_p99_ms": 1e3 * lag}

    async def _case(self, size: int, source: str, rounds: int) -> dict[str, float]:
        total = min(transfer_bytes(size), self._most_bytes)
        rates: dict[str, list[float]] = {name: [] for name in _CONTENDERS}
        for turn in range(1 + rounds):  # the first connects and warms up, and does not count
            seed = next(self._seeds)
            for name in np.roll(list(_CONTENDERS), turn).tolist():
                moved = min(total, _CONTENDERS[name] if turn else _WARM_UP_BYTES)
                fragment = moved if name == "contiguous" else size
                async with self._checked(name, fragment, moved, seed):
                    rates[name].append(moved / await self._time(name, str(seed), source) / 1e9)
        # Apart from the timed rounds, where sampling would burden akv and not its rivals.
        for seed in itertools.islice(self._seeds, rounds // 2):
            async with self._checked("akv", size, total, seed):
                samples = await self._both("sample_lag", key=str(seed), source=source)
            for lags, more in zip(self._lags, samples, strict=True):
                lags += more
        return {f"{name}_gbps": statistics.median(runs[1:]) for name, runs in rates.items()}

    @asynccontextmanager
    async def _checked(self, name: str, size: int, total: int, seed: int) -> AsyncIterator[None]:
        await self._both("draw", fragment_bytes=size, total_bytes=total, seed=seed)
        yield
        if not await self._receiver.call("check"):
            raise WrongBytesError(f"{name} delivered wrong bytes at {size}-byte fragments")

    async def _time(self, name: str, key: str, source: str) -> float:
        if name != "akv":
            return float((await self._both("run_bare"))[0])
        if isinstance(self._receiver, Remote):
            await self._receiver.call("expect_akv", key=key, source=source)
            elapsed = await self._sender.call("time_akv", key=key, source=source)
            await self._receiver.call("await_akv")
            return float(elapsed)
        at = time.monotonic() + _START_IN
        (sent, _), (asked, arrived) = await self._both("run_akv", key=key, source=source, at=at)
        return float(arrived - min(sent, asked))

    async def _both(self, method: str, **arguments: Any) -> list[Any]:
        return await together(
            *(w.call(method, **arguments) for w in (self._sender, self._receiver))
        )


async def run(*, quick: bool, mib: int, only: str | None, peer: Peer | None, as_json: bool) -> int:
    parts = ["transfers"] if peer else [only] if only else PARTS[:2] if quick else PARTS
    report: dict[str, Any] = {}
    try:
        if "transfers" in parts:
            report |= await _transfers(mib << 20, peer, quick=quick)
        if "planning" in parts:
            progress("planning long requests")
            report["planning"] = [planning.measure(*c) for c in PLANNING[: 1 if quick else None]]
        if "stores" in parts:
            report["stores"] = await stores.measure(mib << 20, 3 if quick else 9)
    except WrongBytesError as error:
        progress(f"akv bench: {error}")
        return 1
    if as_json:
        print_json(report)
    else:
        print(*lines(report), sep="\n")
    return 0


async def _transfers(most_bytes: int, peer: Peer | None, *, quick: bool) -> dict[str, Any]:
    plan = QUICK if quick else FULL
    if peer is not None:
        async with (
            connect(peer.address, peer.key, insecure=peer.insecure) as (remote, site),
            spawn("sender", WORKER, loopback=False) as sender,
        ):
            await sender.call("start", sends=True, site=site)
            return await Bench(sender, remote, most_bytes).measure(*plan)
    # It would override the choice of link, for every contender and without a word.
    env = {name: value for name, value in os.environ.items() if name != "UCX_TLS"}
    async with spawn("sender", WORKER, env) as one, spawn("receiver", WORKER, env) as other:
        await together(one.call("start", sends=True), other.call("start", sends=False))
        return await Bench(one, other, most_bytes).measure(*plan)
