"""That the benchmark runs and checks its bytes. Speed is judged by running it, never here."""

import asyncio
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import akv
from akv.cli.bench import command, latency, memory, pair, stores, workload
from akv.cli.bench.models import MODELS
from akv.cli.bench.report import lines
from akv.cli.bench.worker import BenchWorker
from akv.cli.main import main
from akv.runtime.control.keys import generate
from tests.support import commands
from tests.support.forks import preload, run_script, running
from tests.support.servers import program
from tests.support.workers import free_address

PATHS = {"local": "shared-slots", "tcp": "nixl"}

preload(pair.WORKER)


@pytest.fixture(autouse=True)
def forked_workers(monkeypatch):
    monkeypatch.setattr(pair, "spawn", commands.spawn)


@pytest.fixture
def in_one_process(monkeypatch):
    monkeypatch.setattr(pair, "spawn", commands.on_this_loop(BenchWorker))


def test_the_quick_benchmark_reports_every_case(capsys, monkeypatch):
    monkeypatch.setattr(command, "LATENCY", [(1, 1, 200)])
    assert main(["bench", "--quick", "--json", "--mib", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    text = "".join(lines(report))
    assert all(words in text for words in ("per round trip", "shared-slots"))

    ms, rate, trip = map(report.pop, ["latency_ms", "transfers_per_s", "zmq_rtt_ms"])
    assert min(ms, rate, trip) > 0
    assert report.pop("latency_trips") == pytest.approx(ms / trip)
    assert report.pop("transfers_per_trip") == pytest.approx(rate * trip / 1e3)
    assert report.pop("latency_path") == "shared-slots"

    assert set(report) == {"cases", "idle_cpu", "loop_lag_p99_ms"}
    assert [(*map(case.pop, ["link", "path", "fragment_bytes"]),) for case in report["cases"]] == [
        (link, PATHS[link], size)
        for link in ("local", "tcp")
        for size in (256, 4096, 32768, 262144)
    ]
    for case in report["cases"]:
        assert set(case) == {"akv_gbps", "nixl_gbps", "contiguous_gbps"}
        assert min(case.values()) > 0


@pytest.mark.usefixtures("in_one_process")
def test_a_row_that_took_another_path_ends_the_run(capsys, monkeypatch):
    monkeypatch.setitem(workload.ENGINE_CONFIG, "local", "TLS=tcp")
    monkeypatch.setattr(command, "LATENCY", [(1, 1, 8)])
    assert main(["bench", "--quick", "--only", "latency", "--json"]) == 1
    out, err = capsys.readouterr()
    assert (out, "meant to use shared-slots, and used {'nixl': 1}" in err) == ("", True)


@pytest.mark.usefixtures("in_one_process")
async def test_single_pages_are_timed_beside_a_stream_on_both_links(monkeypatch):
    monkeypatch.setattr(latency, "STREAMS", [("local", 32768), ("tcp", 32768)])
    rows = await latency.beside_a_stream(4 << 20, samples=4)
    assert [row["path"] for row in rows] == ["shared-slots", "nixl"]
    assert all(row["ratio"] == pytest.approx(row["p99_ms"] / row["alone_p50_ms"]) for row in rows)
    assert all(row["samples"] >= 4 and 0 < row["p50_ms"] <= row["p99_ms"] for row in rows)
    assert "stream of 4 MiB" in "".join(lines({"mixed": rows}))


@pytest.mark.usefixtures("in_one_process")
async def test_the_fragments_that_the_others_get_are_those_that_akv_moves_for_each_model():
    assert [(model.fragment_bytes, model.page_bytes) for model in MODELS.values()] == [
        (4096, 640 << 10),
        (4096, 640 << 10),
        (256, 640 << 10),
        (64 * 576 * 2, 61 * 64 * 576 * 2),
    ]
    async with pair.on_this_host(pool_bytes=16 << 20) as two:
        for name, model in MODELS.items():
            async with (
                two.runtimes("local", name) as source,
                two.checked("akv", name, 2 * model.page_bytes, seed=1) as moved,
            ):
                await two.both("run_akv", key="1", source=source, at=0)
            assert moved == 2 * model.page_bytes
            with pytest.raises(workload.WrongBytesError, match=name):
                await two.check("nothing", name)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--device cuda", "needs a GPU"),
        ("--device cuda --only mixed", "only transfers, models and"),
    ],
)
def test_what_cannot_work_is_refused_before_any_measuring(
    capsys, monkeypatch, arguments, complaint
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(pair, "spawn", None)
    assert main(["bench", *arguments.split()]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("size", [256, 2 << 20])
def test_the_check_notices_one_wrong_word_and_a_run_that_moved_nothing(size):
    drawn, source = workload.draw(size, 4 << 20, seed=1), workload.source_pool()
    pool = np.zeros(len(source), source.dtype)

    def move():
        rows = pool.reshape(-1, size // 8)
        rows[drawn.destinations] = source.reshape(rows.shape)[drawn.sources]
        return rows

    move()
    assert workload.check_and_clear(pool, drawn)
    assert not workload.check_and_clear(pool, drawn)
    move()[drawn.destinations[-1], -1] += 1
    assert not workload.check_and_clear(pool, drawn)


@pytest.mark.usefixtures("in_one_process")
async def test_the_memory_tier_is_timed_beside_its_baselines_and_a_miss_ends_the_run(monkeypatch):
    async with pair.on_this_host(pool_bytes=8 << 20) as two:
        rows = await memory.measure(two, 2 << 20, 3, cuda=False)
        assert "a peer's" in "".join(lines({"memory": rows}))
        assert [(row.pop("link"), *row.pop("paths")) for row in rows] == list(PATHS.items())
        assert all(len(row) == 5 and min(row.values()) > 0 for row in rows)
        monkeypatch.setattr(BenchWorker, "publish", lambda self, seed: asyncio.sleep(0))
        with pytest.raises(workload.WrongBytesError, match="peer delivered wrong bytes"):
            await memory.measure(two, 2 << 20, 1, cuda=False)


def test_the_stores_benchmark_reports_every_case(capsys, monkeypatch):
    monkeypatch.setattr(stores, "LOOKUP_TOKENS", 320)
    monkeypatch.setenv("PATH", str(Path(program("redis-server")).parent), prepend=os.pathsep)
    assert main(["bench", "--only", "stores", "--quick", "--json", "--mib", "1"]) == 0
    report = json.loads(capsys.readouterr().out)["stores"]
    assert [row["store"] for row in report["fetch"]] == ["disk"] * 2 + ["directory"] * 2 + [
        "redis"
    ] * 2
    assert all(row["akv_gbps"] > 0 < row["plain_gbps"] for row in report["fetch"])
    assert [row["store"] for row in report["lookup"]] == ["directory", "redis"]


def test_two_hosts_measure_with_a_key_and_refuse_to_go_beyond_loopback_without(
    capsys, monkeypatch, tmp_path
):
    monkeypatch.setattr(command, "QUICK", ((4096,), 2, 0.01))
    assert main(["bench", "--listen", "0.0.0.0:5700"]) == 2
    assert "--insecure" in capsys.readouterr().err
    key, address = str(tmp_path / "key"), free_address()
    generate(key)
    listening = Path(akv.__file__).with_name("__main__.py"), "bench", "--listen", address
    with running(run_script, *listening, "--key", key) as (listener, output):  # it spawns for real
        assert address in output.readline()
        connecting = ["--connect", address, "--key", key, "--quick", "--json", "--mib", "1"]
        assert main(["bench", *connecting]) == 0
        listener.join(60)
        assert listener.exitcode == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert (case.pop("link"), case.pop("path"), min(case.values()) > 0) == ("network", "nixl", True)
