"""The benchmark's figures as text."""

from collections.abc import Iterator
from typing import Any

_CEILINGS = {"contiguous": "contiguous", "copy": "device copy"}
_LATENCY = (
    "one page over {latency_path}: {latency_ms:.3f} ms, "
    "or {latency_trips:.1f} bare ZeroMQ round trips of {zmq_rtt_ms:.3f} ms",
    "many in flight: {transfers_per_s:,.0f} transfers/s, "
    "or {transfers_per_trip:.2f} per round trip",
)
_MIXED = (
    "{link:6} {path:12} {page_bytes:8} {alone_p50_ms:9.2f} {p50_ms:8.2f} {p99_ms:8.2f} "
    "{ratio:6.1f}x {samples:7} {stream_gbps:11.2f}"
)
_MEMORY = (
    "{link:6} {memory_gbps:9.2f} {copy_gbps:11.2f} {own:6.0%} {two_threads_gbps:13.2f} "
    "{peer_gbps:9.2f} {receive_gbps:10.2f} {peer:6.0%}  {used}"
)


def lines(report: dict[str, Any], rivals: dict[str, str] | None = None) -> Iterator[str]:
    """`rivals` has the column title of each other library that was measured."""
    titles = {"nixl": "NIXL"} | (rivals or {})
    if "cases" in report:
        yield from _rates(report["cases"], titles)
        yield f"idle: {report['idle_cpu']:.2%} of a core"
        yield f"loop lag under load: {report['loop_lag_p99_ms']:.1f} ms at p99"
    if "models" in report:
        yield from _rates(report["models"], titles)
    if "latency_ms" in report:
        yield from (line.format_map(report) for line in _LATENCY)
    if "mixed" in report:
        yield f"one page beside a stream of {report['mixed'][0]['stream_bytes'] >> 20} MiB, in ms:"
        yield "link   path             page alone p50      p50      p99   ratio samples stream GB/s"
        yield from map(_MIXED.format_map, report["mixed"])
    if "memory" in report:
        yield "Llama-70B pages from a memory tier, in GB/s:"
        yield "link    own tier  plain copy  share  on 2 threads  a peer's  a receive  share  paths"
    for row in report.get("memory", ()):
        own, peer = row["memory_gbps"] / row["copy_gbps"], row["peer_gbps"] / row["receive_gbps"]
        yield _MEMORY.format(**row, own=own, peer=peer, used=", ".join(row["paths"]))
    if stores := report.get("stores"):
        yield "store      pages               akv GB/s  plain GB/s  share"
        for store, shape, akv, plain in map(dict.values, stores["fetch"]):
            yield f"{store:10} {shape:18} {akv:9.2f} {plain:11.2f} {akv / plain:6.0%}"
        for store, ms, trips, lag in map(dict.values, stores["lookup"]):
            yield (
                f"{store} lookup of 32,000 tokens: {ms:.0f} ms, round trips: {trips:g}, "
                f"loop lag: {lag:.1f} ms at p99"
            )


def _rates(cases: list[dict[str, Any]], titles: dict[str, str]) -> Iterator[str]:
    """Tabulate each contender's GB/s, with akv's as a multiple or a share of it."""
    others = [key for key in titles | _CEILINGS if any(f"{key}_gbps" in case for case in cases)]
    table = [["link", "path", "fragment", "akv GB/s"]]
    for key in others:
        table[0] += [titles[key], "ratio"] if key in titles else [_CEILINGS[key], "share"]
    for case in cases:
        ours = case["akv_gbps"]
        table.append(
            row := [case["link"], case["path"], str(case["fragment_bytes"]), f"{ours:.2f}"]
        )
        for key in others:
            if (theirs := case.get(f"{key}_gbps")) is None:
                row += ["-", "-"]
            elif key in titles:
                row += [f"{theirs:.3f}", f"{ours / theirs:.2f}x"]
            else:
                row += [f"{theirs:.2f}", f"{ours / theirs:.0%}"]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row, case in zip(table, [{}, *cases], strict=True):
        aligned = [*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])]
        yield "  ".join([*aligned, case.get("model", "")]).rstrip()
