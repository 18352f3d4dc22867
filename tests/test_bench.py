"""That the benchmark runs and checks its bytes. Speed is judged by running it, never here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from akv.cli.bench import command, stores, workload
from akv.cli.main import main
from akv.runtime.keys import generate
from tests.support.servers import program
from tests.support.workers import free_address


def test_the_quick_benchmark_reports_every_case(capsys, monkeypatch):
    monkeypatch.setattr(command, "LATENCY", [(1, 1, 200)])
    assert main(["bench", "--quick", "--json", "--mib", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert min(map(report.pop, ["latency_ms", "transfers_per_s", "zmq_rtt_ms"])) > 0
    assert set(report) == {"cases", "idle_cpu", "loop_lag_p99_ms", "planning"}
    assert [row.pop("tokens") for row in report["planning"]] == [128_000]
    assert all(min(row.values()) > 0 for row in report["planning"])
    assert [(case.pop("link"), case.pop("fragment_bytes")) for case in report["cases"]] == [
        (link, size) for link in ("local", "tcp") for size in (256, 4096, 32768, 262144)
    ]
    for case in report["cases"]:
        assert set(case) == {"akv_gbps", "nixl_gbps", "contiguous_gbps"}
        assert min(case.values()) > 0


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
    listening = [sys.executable, "-m", "akv", "bench", "--listen", address, "--key", key]
    with subprocess.Popen(listening, stderr=subprocess.PIPE, text=True) as listener:
        try:
            assert address in listener.stderr.readline()
            assert (
                main(
                    ["bench", "--connect", address, "--key", key, "--quick", "--json", "--mib", "1"]
                )
                == 0
            )
            assert listener.wait(60) == 0
        finally:
            listener.kill()
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert (case.pop("link"), min(case.values()) > 0) == ("network", True)
