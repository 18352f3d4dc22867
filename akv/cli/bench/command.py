"""Choosing the benchmark's parts and their sizes, running them, and printing the report."""

from typing import Any

from akv.cli.bench import latency, planning, scale, stores
from akv.cli.bench.pair import Peer, between_hosts, on_this_host
from akv.cli.bench.report import lines
from akv.cli.bench.transfers import Race
from akv.cli.bench.workload import WrongBytesError
from akv.cli.terminal import print_json, progress

PARTS = "transfers", "latency", "planning", "mixed", "scale", "stores"
QUICK_PARTS = PARTS[:3]
KiB = 1024
QUICK = (256, 4 * KiB, 32 * KiB, 256 * KiB), 5, 1.0  # sizes, rounds, seconds of idling
FULL = (256, KiB, 4 * KiB, 16 * KiB, 32 * KiB, 256 * KiB), 15, 10.0
LATENCY = (8, 3, 640), (24, 5, 1280)  # quick and full: rounds, bursts, transfers in a burst
SCALE = (64, 10_000), (640, 100_000)  # peers, waiting transfers
REST = 1.0, 8.0  # quick and full, in seconds. The second spans a heartbeat to every peer.
PLANNING = (128_000, 3), (1_280_000, 3)  # tokens, rounds


async def run(*, quick: bool, mib: int, only: str | None, peer: Peer | None, as_json: bool) -> int:
    parts = ("transfers",) if peer else (only,) if only else QUICK_PARTS if quick else PARTS
    try:
        report = await _measure(set(parts), mib << 20, peer, quick=quick)
    except WrongBytesError as error:
        progress(f"akv bench: {error}")
        return 1
    if as_json:
        print_json(report)
    else:
        print(*lines(report), sep="\n")
    return 0


async def _measure(
    parts: set[str], most_bytes: int, peer: Peer | None, *, quick: bool
) -> dict[str, Any]:
    report: dict[str, Any] = {}
    if parts & {"transfers", "latency"}:
        async with between_hosts(peer) if peer else on_this_host() as pair:
            if "transfers" in parts:
                report |= await Race(pair, most_bytes).measure(*(QUICK if quick else FULL))
            if "latency" in parts:
                report |= await latency.measure(pair, *LATENCY[not quick])
    if "planning" in parts:
        progress("planning long requests")
        report["planning"] = [planning.measure(*c) for c in PLANNING[: 1 if quick else None]]
    if "mixed" in parts:
        report["mixed"] = await latency.beside_a_stream(4 * most_bytes, 20 if quick else 200)
    if "scale" in parts:
        sizes = SCALE[: 1 if quick else None]
        report["scale"] = [await scale.measure(*size, REST[not quick]) for size in sizes]
    if "stores" in parts:
        report["stores"] = await stores.measure(most_bytes, 3 if quick else 9)
    return report
