"""`python -m benchmarks`: `akv bench` with more parts, with gloo and Mooncake, and with a chart."""

import argparse
import asyncio
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from akv.cli import arguments
from akv.cli.bench import remote
from akv.cli.bench.command import STORE_ROUNDS, THROUGHPUT_PARTS, Benchmark
from akv.cli.bench.pair import Pair
from akv.cli.bench.parts import PARTS, QUICK_PARTS
from akv.cli.bench.transfers import Contender
from akv.cli.hosts import Rendezvous
from akv.cli.main import exit_status
from akv.errors import ConfigError
from benchmarks import ceiling, chart, contention, cost, report, scale, turns
from benchmarks.rivals import installed

_PARTS = PARTS | {
    "transfers": "large transfers by fragment size, beside bare NIXL, gloo and Mooncake",
    "ceiling": "a long request when the copies and the link take no time",
    "cost": "the event loops' CPU time for long requests, beside that for one page",
    "gil": "transfers beside a thread that holds the GIL",
    "scale": "many peers and many waiting transfers",
    "turns": "the longest turn of the event loop under each kind of load",
}
_QUICK_PARTS = *QUICK_PARTS, "ceiling"

# Each pair has the value for --quick, and then the value for the full benchmark.
CEILING_ROUNDS = 8, 24
COST_ROUNDS = 3, 5
GIL_ROUNDS = 5, 15
REST = 1.0, 8.0  # seconds; the longer spans a heartbeat to every peer
TURNS_DIVISOR = 128, 1

# Each size is the peers, the waiting transfers and the transport. --quick runs only the first.
# On one host, "nixl" means shared slots.
SCALE = (64, 10_000, "nixl"), (640, 100_000, "tcp")


class FullBenchmark(Benchmark):
    all_parts, quick_parts = _PARTS, _QUICK_PARTS

    async def run(self) -> int:
        if status := await super().run():
            return status
        if self.args.chart:
            chart.draw(self.figures, self.args.chart)
        # Some loads are known to pass the limit, so a run of every part does not fail for it.
        return int(
            "turns" in self.args.only and max(self.figures["turns"].values()) > turns.LIMIT_MS
        )

    def check(self) -> None:
        super().check()
        if self.args.chart:
            if not self.parts & THROUGHPUT_PARTS:
                raise ConfigError("--chart draws transfers and models, and --only names neither")
            chart.check(self.args.chart)

    async def measure(self) -> None:
        await super().measure()
        figures, parts, full = self.figures, self.parts, self.full
        if "stores" in parts:
            fetches = await contention.measure_fetches(self.most_bytes, STORE_ROUNDS[full])
            figures["stores"]["beside_gil"] = fetches
        if "ceiling" in parts:
            figures |= await ceiling.measure(CEILING_ROUNDS[full])
        if "cost" in parts:
            figures["cost"] = await cost.measure(COST_ROUNDS[full])
        if "gil" in parts:
            figures["gil"] = await contention.measure(GIL_ROUNDS[full])
        if "scale" in parts:
            sizes = SCALE if full else SCALE[:1]
            figures["scale"] = [await scale.measure(*size, REST[full]) for size in sizes]
        if "turns" in parts:
            figures["turns"] = await turns.measure(TURNS_DIVISOR[full])

    async def measure_throughput(self, pair: Pair, rivals: Mapping[str, Contender]) -> None:
        if not self.full or self.cuda or pair.remote:
            await super().measure_throughput(pair, rivals)
            return
        async with installed() as found:
            self.figures["skipped"] = found.skipped
            await super().measure_throughput(pair, found.contenders)

    def lines(self) -> Iterator[str]:
        return report.lines(self.figures)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    arguments.add_json(parser)
    arguments.add_bench(parser, _PARTS, _QUICK_PARTS)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the rates as SVG")
    args = parser.parse_args(argv)
    arguments.check_bench(parser, args)
    if args.chart and args.listen:
        parser.error("--chart goes with --connect: the host that listens has no figures")
    if args.listen:
        work = remote.listen(Rendezvous(args.listen, args.key, args.insecure))
    else:
        work = FullBenchmark(args).run()
    return exit_status("benchmarks", lambda: asyncio.run(work))
