"""Choosing the benchmark's parts and their sizes, running them, and printing the report."""

import argparse
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from akv.cli.bench import latency, memory, stores
from akv.cli.bench.pair import Pair, between_hosts, on_this_host
from akv.cli.bench.parts import PARTS, QUICK_PARTS
from akv.cli.bench.report import lines
from akv.cli.bench.transfers import Contender, Throughput
from akv.cli.bench.workload import POOL_BYTES, WrongBytesError, WrongPathError
from akv.cli.hosts import Rendezvous
from akv.cli.terminal import print_json, progress
from akv.errors import ConfigError

THROUGHPUT_PARTS = {"transfers", "models"}
CUDA_PARTS = {*THROUGHPUT_PARTS, "memory"}

KiB = 1024
QUICK = (256, 4 * KiB, 32 * KiB, 256 * KiB), 5, 1.0  # sizes, rounds, seconds of idling
FULL = (256, KiB, 4 * KiB, 16 * KiB, 32 * KiB, 256 * KiB), 9, 8.0
# Each pair has the value for --quick, and then the value for the full benchmark.
MODEL_ROUNDS = 1, 5
LATENCY = (8, 3, 640), (24, 5, 1280)  # rounds, bursts, transfers in a burst
MIXED_SAMPLES = 20, 200
STORE_ROUNDS = 3, 9
MEMORY_ROUNDS = 5, 21


class Benchmark:
    """One run of `akv bench`. The repository's `benchmarks` package adds parts in a subclass.

    Attributes:
        figures: What has been measured, as `--json` prints it.
    """

    all_parts: Collection[str] = PARTS
    quick_parts: Collection[str] = QUICK_PARTS

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.figures = args, dict[str, Any]()
        self.full = not args.quick
        self.cuda = args.device == "cuda"
        self.most_bytes = args.mib << 20
        if args.connect or args.only:
            self.parts = set(args.only or ["transfers"])
        elif self.cuda:
            self.parts = CUDA_PARTS
        else:
            self.parts = set(self.all_parts if self.full else self.quick_parts)

    async def run(self) -> int:
        """Measure, print the figures, and return the exit status."""
        self.check()
        try:
            await self.measure()
        except (WrongBytesError, WrongPathError) as error:
            progress(f"akv bench: {error}")
            return 1
        if self.args.json:
            print_json(self.figures)
        else:
            print(*self.lines(), sep="\n")
        return 0

    def check(self) -> None:
        """Refuse now what would otherwise fail after minutes."""
        if self.cuda and self.parts - CUDA_PARTS:
            raise ConfigError("--device cuda measures only transfers, models and memory")
        if self.cuda and not torch.cuda.is_available():
            raise ConfigError(
                "--device cuda needs a GPU and a CUDA build of torch, which sees none"
            )

    async def measure(self) -> None:
        args, parts, full = self.args, self.parts, self.full
        if parts & {*CUDA_PARTS, "latency"}:  # these share one pair of processes
            peer = Rendezvous(args.connect, args.key, args.insecure) if args.connect else None
            async with between_hosts(peer) if peer else on_this_host(device=args.device) as pair:
                if parts & THROUGHPUT_PARTS:
                    await self.measure_throughput(pair, {})
                if "latency" in parts:
                    self.figures |= await latency.measure(pair, *LATENCY[full])
                if "memory" in parts:
                    sizes = min(self.most_bytes, POOL_BYTES), MEMORY_ROUNDS[full]
                    self.figures["memory"] = await memory.measure(pair, *sizes, cuda=self.cuda)
        if "mixed" in parts:
            stream_bytes = 4 * self.most_bytes
            self.figures["mixed"] = await latency.beside_a_stream(stream_bytes, MIXED_SAMPLES[full])
        if "stores" in parts:
            self.figures["stores"] = await stores.measure(self.most_bytes, STORE_ROUNDS[full])

    async def measure_throughput(self, pair: Pair, rivals: Mapping[str, Contender]) -> None:
        throughput = Throughput(pair, rivals, self.most_bytes, cuda=self.cuda)
        if "transfers" in self.parts:
            self.figures |= await throughput.fragments(*(FULL if self.full else QUICK))
        if "models" in self.parts:
            self.figures["models"] = await throughput.models(MODEL_ROUNDS[self.full])

    def lines(self) -> Iterator[str]:
        return lines(self.figures)
