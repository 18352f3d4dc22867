"""The benchmark's figures as text."""

from collections.abc import Iterator
from typing import Any

_RIVALS = {"nixl": "NIXL", "gloo": "gloo", "mooncake": "Mooncake"}
_CEILINGS = {"contiguous": "contiguous", "copy": "device copy"}
_LATENCY = (
    "one page over {latency_path}: {latency_ms:.3f} ms, "
    "or {latency_trips:.1f} bare ZeroMQ round trips of {zmq_rtt_ms:.3f} ms",
    "many in flight: {transfers_per_s:,.0f} transfers/s, "
    "or {transfers_per_trip:.2f} per round trip",
)
_CEILING = (
    "ceiling of akv's own Python, with no bytes moved, in {chunks:g} chunks over {path}:",
    "  {ms:.2f} ms, or {ceiling_trips:.1f} bare ZeroMQ round trips of {zmq_rtt_ms:.3f} ms",
    "  beside a thread that holds the GIL: {beside_gil_ms:.1f} ms, "
    "or {ceiling_trips_beside_gil:.0f} round trips",
)
_ROW = "{link:6} {path:12} "
_LOOPS = _ROW + "{tokens:8,} {page_ms:9.2f} {request_ms:8.2f} {ratio:6.1f}x  {model}"
_GIL = _ROW + "{tokens:8,} {alone_ms:9.2f} {beside_ms:8.2f} {ratio:6.1f}x  {model}"
_MIXED = _ROW + (
    "{page_bytes:8} {alone_p50_ms:9.2f} {p50_ms:8.2f} {p99_ms:8.2f} {ratio:6.1f}x "
    "{samples:7} {stream_gbps:11.2f}"
)
_COST = "{call_ms:.3f} ms to call, {transfer_ms:.2f} ms in all, {cpu_ms:.2f} ms of CPU"
_SCALE = (
    "  idle: {idle_cpu:.2%} of a core; "
    "loop lag: {loop_lag_p99_ms:.1f} ms at p99, {loop_lag_max_ms:.1f} ms at most",
    "  time: {connect_s:.1f} s to connect, {open_s:.2f} s to open, {cancel_s:.2f} s to cancel",
    "  resident: {resident_mib:.0f} MiB, "
    "of which {peers_mib:.0f} for the peers and {waiting_mib:.0f} for the transfers",
)


def lines(report: dict[str, Any]) -> Iterator[str]:
    if "cases" in report:
        yield from _rates(report["cases"])
        yield f"idle: {report['idle_cpu']:.2%} of a core"
        yield f"loop lag under load: {report['loop_lag_p99_ms']:.1f} ms at p99"
    if "models" in report:
        yield from _rates(report["models"])
    for name, reason in report.get("skipped", {}).items():
        yield f"skipped {name}: {reason}"
    if "latency_ms" in report:
        yield from (line.format_map(report) for line in _LATENCY)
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
    if "mixed" in report:
        yield f"one page beside a stream of {report['mixed'][0]['stream_bytes'] >> 20} MiB, in ms:"
        yield "link   path             page alone p50      p50      p99   ratio samples stream GB/s"
        yield from map(_MIXED.format_map, report["mixed"])
    for row in report.get("scale", ()):
        yield "{peers} peers and {waiting:,} waiting transfers, over {path}:".format_map(row)
        yield "  one more transfer: " + _COST.format_map(row["all_waiting"])
        yield "  with none waiting: " + _COST.format_map(row["none_waiting"])
        yield from (line.format_map(row) for line in _SCALE)
    if stores := report.get("stores"):
        yield "store      pages               akv GB/s  plain GB/s  share"
        for store, shape, akv, plain in map(dict.values, stores["fetch"]):
            yield f"{store:10} {shape:18} {akv:9.2f} {plain:11.2f} {akv / plain:6.0%}"
        for shape, alone, beside in map(dict.values, stores["beside_gil"]):
            yield (
                f"directory fetch of {shape}: {alone:.0f} ms alone, and {beside:.0f} ms "
                f"beside a thread that holds the GIL ({beside / alone:.1f}x)"
            )
        for store, ms, trips, lag in map(dict.values, stores["lookup"]):
            yield (
                f"{store} lookup of 32,000 tokens: {ms:.0f} ms, round trips: {trips:g}, "
                f"loop lag: {lag:.1f} ms at p99"
            )


def _rates(cases: list[dict[str, Any]]) -> Iterator[str]:
    """Tabulate each contender's GB/s, with akv's as a multiple or a share of it."""
    others = [key for key in _RIVALS | _CEILINGS if any(f"{key}_gbps" in case for case in cases)]
    table = [["link", "path", "fragment", "akv GB/s"]]
    for key in others:
        table[0] += [_RIVALS[key], "ratio"] if key in _RIVALS else [_CEILINGS[key], "share"]
    for case in cases:
        ours = case["akv_gbps"]
        table.append(
            row := [case["link"], case["path"], str(case["fragment_bytes"]), f"{ours:.2f}"]
        )
        for key in others:
            if (theirs := case.get(f"{key}_gbps")) is None:
                row += ["-", "-"]
            elif key in _RIVALS:
                row += [f"{theirs:.3f}", f"{ours / theirs:.2f}x"]
            else:
                row += [f"{theirs:.2f}", f"{ours / theirs:.0%}"]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row, case in zip(table, [{}, *cases], strict=True):
        aligned = [*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])]
        yield "  ".join([*aligned, case.get("model", "")]).rstrip()
