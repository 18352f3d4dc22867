"""The benchmark's figures as text."""

from collections.abc import Iterator
from typing import Any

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
        yield "link     fragment  akv GB/s  NIXL GB/s   ratio  contiguous GB/s  share"
        for link, size, akv, nixl, contiguous in map(dict.values, report["cases"]):
            yield (
                f"{link:7} {size:9} {akv:9.2f} {nixl:10.3f} {akv / nixl:6.2f}x "
                f"{contiguous:16.2f} {akv / contiguous:6.0%}"
            )
        yield f"idle: {report['idle_cpu']:.2%} of a core"
        yield f"loop lag under load: {report['loop_lag_p99_ms']:.1f} ms at p99"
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
        yield "{peers} peers and {waiting:,} waiting transfers:".format_map(row)
        yield "  one more transfer: " + _COST.format_map(row["all_waiting"])
        yield "  with none waiting: " + _COST.format_map(row["none_waiting"])
        yield from (line.format_map(row) for line in _SCALE)
    for tokens, plan, messages, ranges in map(dict.values, report.get("planning", ())):
        yield (
            f"{tokens:,} tokens of 80 layers: {plan:.1f} ms to plan on the loop; while they move, "
            f"{messages:.0f} ms of messages there and {ranges:.0f} ms of ranges on a thread"
        )
    if stores := report.get("stores"):
        yield "store      pages               akv GB/s  plain GB/s  share"
        for store, shape, akv, plain in map(dict.values, stores["fetch"]):
            yield f"{store:10} {shape:18} {akv:9.2f} {plain:11.2f} {akv / plain:6.0%}"
        for store, ms, trips, lag in map(dict.values, stores["lookup"]):
            yield (
                f"{store} lookup of 32,000 tokens: {ms:.0f} ms, round trips: {trips:g}, "
                f"loop lag: {lag:.1f} ms at p99"
            )
