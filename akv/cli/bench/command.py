"""Choosing the benchmark's parts and their sizes, running them, and printing the report."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from akv.cli.bench import ceiling, chart, contention, cost, latency, lineup, scale, stores
from akv.cli.bench.pair import between_hosts, on_this_host
from akv.cli.bench.parts import PARTS
from akv.cli.bench.report import lines
from akv.cli.bench.transfers import Race
from akv.cli.bench.workload import WrongBytesError, WrongPathError
from akv.cli.hosts import Meeting
from akv.cli.terminal import print_json, progress
from akv.errors import ConfigError

_QUICK_PARTS = {"transfers", "latency", "ceiling"}
_RACES = {"transfers", "models"}

KiB = 1024
QUICK = (256, 4 * KiB, 32 * KiB, 256 * KiB), 5, 1.0  # sizes, rounds, seconds of idling
FULL = (256, KiB, 4 * KiB, 16 * KiB, 32 * KiB, 256 * KiB), 9, 8.0
# Each of these pairs is for --quick, and then for the full benchmark.
MODEL_ROUNDS = 1, 5
LATENCY = (8, 3, 640), (24, 5, 1280)  # rounds, bursts, transfers in a burst
CEILING_ROUNDS = 8, 24
COST_ROUNDS = 3, 5
GIL_ROUNDS = 5, 15
MIXED_SAMPLES = 20, 200
REST = 1.0, 8.0  # seconds; the longer spans a heartbeat to every peer
STORE_ROUNDS = 3, 9

# --quick runs only the first size.
# Peers, waiting transfers and transport. On one host, "nixl" means shared slots.
SCALE = (64, 10_000, "nixl"), (640, 100_000, "tcp")


class Options(NamedTuple):
    quick: bool
    mib: int
    only: list[str]
    peer: Meeting | None
    device: str
    chart: Path | None

    @property
    def parts(self) -> set[str]:
        if self.peer or self.only:
            return set(self.only or ["transfers"])
        return _RACES if self.device == "cuda" else _QUICK_PARTS if self.quick else set(PARTS)


async def run(options: Options, *, as_json: bool) -> int:
    _check(options)
    try:
        report = await _measure(options)
    except (WrongBytesError, WrongPathError) as error:
        progress(f"akv bench: {error}")
        return 1
    if as_json:
        print_json(report)
    else:
        print(*lines(report), sep="\n")
    if options.chart:
        chart.draw(report, options.chart)
    return 0


def _check(options: Options) -> None:
    """Refuse now what would otherwise fail after minutes."""
    if options.device == "cuda":
        if options.parts - _RACES:
            raise ConfigError("--device cuda measures only transfers and models")
        if not torch.cuda.is_available():
            raise ConfigError(
                "--device cuda needs a GPU and a CUDA build of torch, which sees none"
            )
    if options.chart:
        if not options.parts & _RACES:
            raise ConfigError("--chart draws transfers and models, and --only names neither")
        chart.check(options.chart)


async def _measure(options: Options) -> dict[str, Any]:
    parts, most_bytes, full = options.parts, options.mib << 20, not options.quick
    report = await _between_two(options) if parts & {*_RACES, "latency"} else {}
    if "ceiling" in parts:
        report |= await ceiling.measure(CEILING_ROUNDS[full])
    if "cost" in parts:
        report["cost"] = await cost.measure(COST_ROUNDS[full])
    if "gil" in parts:
        report["gil"] = await contention.measure(GIL_ROUNDS[full])
    if "mixed" in parts:
        report["mixed"] = await latency.beside_a_stream(4 * most_bytes, MIXED_SAMPLES[full])
    if "scale" in parts:
        sizes = SCALE[: None if full else 1]
        report["scale"] = [await scale.measure(*size, REST[full]) for size in sizes]
    if "stores" in parts:
        report["stores"] = await stores.measure(most_bytes, STORE_ROUNDS[full])
    return report


async def _between_two(options: Options) -> dict[str, Any]:
    """Run the parts that share one pair of processes."""
    parts, peer = options.parts, options.peer
    full, cuda = not options.quick, options.device == "cuda"
    report: dict[str, Any] = {}
    async with between_hosts(peer) if peer else on_this_host(device=options.device) as pair:
        async with AsyncExitStack() as stack:
            rivals = None
            if full and parts & _RACES and not peer and not cuda:
                rivals = await stack.enter_async_context(lineup.installed())
                report["skipped"] = rivals.skipped
            race = Race(pair, rivals, options.mib << 20, cuda=cuda)
            if "transfers" in parts:
                report |= await race.fragments(*(FULL if full else QUICK))
            if "models" in parts:
                report["models"] = await race.models(MODEL_ROUNDS[full])
        if "latency" in parts:
            report |= await latency.measure(pair, *LATENCY[full])
    return report
