"""The figures as text: those of `akv bench`, and then those of the other parts."""

from collections.abc import Iterator
from typing import Any

from akv.cli.bench import report as akv_bench

_RIVALS = {"gloo": "gloo", "mooncake": "Mooncake"}
_CEILING = (
    "ceiling of akv's own Python, with no bytes moved, in {chunks:g} chunks over {path}:",
    "  {ms:.2f} ms, or {ceiling_trips:.1f} bare ZeroMQ round trips of {zmq_rtt_ms:.3f} ms",
    "  beside a thread that holds the GIL: {beside_gil_ms:.1f} ms, "
    "or {ceiling_trips_beside_gil:.0f} round trips",
)
_ROW = "{link:6} {path:12} "
_LOOPS = _ROW + "{tokens:8,} {page_ms:9.2f} {request_ms:8.2f} {ratio:6.1f}x  {model}"
_GIL = _ROW + "{tokens:8,} {alone_ms:9.2f} {beside_ms:8.2f} {ratio:6.1f}x  {model}"
_COST = "{call_ms:.3f} ms to call, {transfer_ms:.2f} ms in all, {cpu_ms:.2f} ms of CPU"
_SCALE = (
    "  idle: {idle_cpu:.2%} of a core; "
    "loop lag: {loop_lag_p99_ms:.1f} ms at p99, {loop_lag_max_ms:.1f} ms at most",
    "  time: {connect_s:.1f} s to connect, {open_s:.2f} s to open, {cancel_s:.2f} s to cancel",
    "  resident: {resident_mib:.0f} MiB, "
    "of which {peers_mib:.0f} for the peers and {waiting_mib:.0f} for the transfers",
)


def lines(report: dict[str, Any]) -> Iterator[str]:
    yield from akv_bench.lines(report, _RIVALS)
    if stores := report.get("stores"):
        for shape, alone, beside in map(dict.values, stores["beside_gil"]):
            yield (
                f"directory fetch of {shape}: {alone:.0f} ms alone, and {beside:.0f} ms "
                f"beside a thread that holds the GIL ({beside / alone:.1f}x)"
            )
    for name, reason in report.get("skipped", {}).items():
        yield f"skipped {name}: {reason}"
    if "ceiling" in report:
        yield from (line.format_map(report | report["ceiling"]) for line in _CEILING)
    if "cost" in report:
        yield "CPU time of both loops, in ms:"
        yield "link   path           tokens  one page  request   ratio"
        yield from map(_LOOPS.format_map, report["cost"])
    if "gil" in report:
        yield "beside a thread that holds the GIL, in ms:"
        yield "link   path           tokens     alone   beside   ratio"
        yield from map(_GIL.format_map, report["gil"])
    for row in report.get("scale", ()):
        yield "{peers} peers and {waiting:,} waiting transfers, over {path}:".format_map(row)
        yield "  one more transfer: " + _COST.format_map(row["all_waiting"])
        yield "  with none waiting: " + _COST.format_map(row["none_waiting"])
        yield from (line.format_map(row) for line in _SCALE)
    if "turns" in report:
        yield "the longest turn of the loop, in CPU time:"
        yield from (f"{longest:6.1f} ms  {load}" for load, longest in report["turns"].items())
