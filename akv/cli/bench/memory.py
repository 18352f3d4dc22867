"""Fetching from a memory tier beside a plain copy, and from a peer's beside a receive."""

import statistics
from typing import Any

import numpy as np

from akv.cli.bench.models import LLAMA_70B
from akv.cli.bench.pair import Pair
from akv.cli.bench.transfers import time_akv
from akv.cli.terminal import progress


async def measure(pair: Pair, total_bytes: int, rounds: int, *, cuda: bool) -> list[dict[str, Any]]:
    """Return a row for each link. Every round has a new prompt, which evicts an earlier one."""
    rows = []
    for link in ["local"] if cuda else ["local", "tcp"]:
        progress(f"{link}, the memory tier")
        tier = f"memory://?max_bytes={max(5 * total_bytes // 2, 2 << 20)}"
        async with pair.runtimes(link, LLAMA_70B, stores=[tier]) as source:
            rates: dict[str, list[float]] = {}
            for turn in range(1 + rounds):  # the first connects and warms up, and does not count
                for name, rate in (await _round(pair, source, total_bytes, turn)).items():
                    rates.setdefault(name, []).append(rate)
            paths = sorted(await pair.receiver.call("paths"))
        medians = {f"{name}_gbps": statistics.median(each[1:]) for name, each in rates.items()}
        rows.append({"link": link, "paths": paths} | medians)
    return rows


async def _round(pair: Pair, source: str, total_bytes: int, turn: int) -> dict[str, float]:
    seed, seconds = next(pair.seeds), dict[str, float]()
    size = (await pair.both("draw", shape=LLAMA_70B, total_bytes=total_bytes, seed=seed))[0]
    await pair.sender.call("publish", seed=seed)
    for name in np.roll(["receive", "peer"], turn).tolist():
        if name == "receive":
            seconds[name] = await time_akv(pair, str(seed), source)
        else:
            seconds[name] = await pair.receiver.call("time_fetch", seed=seed, source=source)
            await pair.receiver.call("publish", seed=seed)
        await pair.check(name, LLAMA_70B)
    for name in np.roll(["memory", "copy", "two_threads"], turn).tolist():
        if name == "memory":
            seconds[name] = await pair.receiver.call("time_fetch", seed=seed)
            await pair.check("the memory tier", LLAMA_70B)
        else:
            threads = 1 if name == "copy" else 2
            seconds[name] = await pair.receiver.call("time_plain_copy", size=size, threads=threads)
    return {name: size / each / 1e9 for name, each in sorted(seconds.items())}
