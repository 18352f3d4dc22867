"""The benchmark's figures as text."""

from collections.abc import Iterator
from typing import Any

_RIVALS = {"nixl": "NIXL", "gloo": "gloo", "mooncake": "Mooncake"}
_CEILINGS = {"contiguous": "contiguous", "copy": "device copy"}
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
        ms, rate, trip = (report[key] for key in ("latency_ms", "transfers_per_s", "zmq_rtt_ms"))
        yield f"one page: {ms:.3f} ms, or {ms / trip:.1f} bare ZeroMQ round trips of {trip:.3f} ms"
        yield f"many in flight: {rate:,.0f} transfers/s, or {rate * trip / 1e3:.2f} per round trip"
    if "mixed" in report:
        yield f"one page beside a stream of {report['mixed'][0]['stream_bytes'] >> 20} MiB, in ms:"
        yield "link         page  alone p50      p50      p99  samples  stream GB/s"
        for row in report["mixed"]:
            yield (
                "{link:7} {page_bytes:9} {alone_p50_ms:10.2f} {p50_ms:8.2f} {p99_ms:8.2f} "
                "{samples:8} {stream_gbps:12.2f}"
            ).format_map(row)
    for row in report.get("scale", ()):
        yield "{peers} peers and {waiting:,} waiting transfers, on {transport}:".format_map(row)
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
    table = [["link", "fragment", "akv GB/s"]]
    for key in others:
        table[0] += [_RIVALS[key], "ratio"] if key in _RIVALS else [_CEILINGS[key], "share"]
    for case in cases:
        ours = case["akv_gbps"]
        table.append(row := [case["link"], str(case["fragment_bytes"]), f"{ours:.2f}"])
        for key in others:
            if (theirs := case.get(f"{key}_gbps")) is None:
                row += ["-", "-"]
            elif key in _RIVALS:
                row += [f"{theirs:.3f}", f"{ours / theirs:.2f}x"]
            else:
                row += [f"{theirs:.2f}", f"{ours / theirs:.0%}"]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for (link, *cells), case in zip(table, [{}, *cases], strict=True):
        aligned = [link.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), case.get("model", "")]
        yield "  ".join(aligned).rstrip()
