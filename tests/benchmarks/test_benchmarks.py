"""That the parts outside the wheel run and check their bytes. Their speed is not judged here."""

import json
import sys
from xml.etree import ElementTree

import pytest
import torch

from akv.cli.bench import command as akv_bench
from akv.cli.bench import pair, stores
from benchmarks import ceiling, chart, command, contention, cost, rivals, scale, turns
from benchmarks.command import main
from benchmarks.report import lines
from benchmarks.workers.requests import RequestWorker
from benchmarks.workers.scale import ScaleWorker
from tests.support import commands
from tests.support.forks import preload

PATHS = {"local": "shared-slots", "tcp": "nixl", "plain": "tcp"}

preload(pair.WORKER)


@pytest.fixture(autouse=True)
def forked_workers(monkeypatch):
    for module in pair, rivals:
        monkeypatch.setattr(module, "spawn", commands.spawn)


def test_the_ceiling_is_reported_in_round_trips(capsys, monkeypatch):
    monkeypatch.setattr(command, "CEILING_ROUNDS", [1])
    assert main(["--quick", "--only", "ceiling", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "no bytes moved" in "".join(lines(report))
    top = report.pop("ceiling")
    assert (top.pop("path"), top.pop("bytes"), top.pop("chunks")) == ("nixl", 320 << 20, 10)
    assert min(top.values()) > 0
    for key, time in ("ceiling_trips", "ms"), ("ceiling_trips_beside_gil", "beside_gil_ms"):
        assert report.pop(key) == pytest.approx(top[time] / top["zmq_rtt_ms"])
    assert not report


def test_a_ceiling_with_chunks_of_another_size_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(ceiling, "CHUNKS", (20, 24))
    assert main(["--only", "ceiling", "--json"]) == 1
    out, err = capsys.readouterr()
    assert (out, "must be staged whole in 20 to 24 chunks" in err) == ("", True)


async def test_transfers_are_timed_beside_the_gil_on_every_path(monkeypatch):
    monkeypatch.setattr(contention, "TOKENS", [16])
    rows = await contention.measure(rounds=1)
    assert {row["link"]: row["path"] for row in rows} == PATHS
    assert all(0 < row["ratio"] == row["beside_ms"] / row["alone_ms"] for row in rows)
    assert f"{rows[-1]['ratio']:.1f}x" in "".join(lines({"gil": rows}))


async def test_fetches_are_timed_beside_the_gil():
    rows = await contention.measure_fetches(1 << 20, rounds=1)
    assert [row["shape"] for row in rows] == list(stores.SHAPES)
    assert all(row["alone_ms"] > 0 < row["beside_ms"] for row in rows)
    report = {"stores": {"fetch": [], "lookup": [], "beside_gil": rows}}
    assert "".join(lines(report)).count("holds the GIL") == len(rows)


async def test_the_loops_time_for_a_request_is_compared_with_that_for_one_page(monkeypatch):
    monkeypatch.setattr(pair, "spawn", commands.on_this_loop(RequestWorker))
    monkeypatch.setattr(cost, "REQUESTS", [(name, 64) for name, _ in cost.REQUESTS])
    rows = await cost.measure(rounds=1)
    assert [(row["link"], row["path"], row["bytes"]) for row in rows] == [
        (link, PATHS[link], 4 * page)
        for page in (640 << 10, 256 << 10)
        for link in ("local", "tcp")
    ]
    assert all(0 < row["ratio"] == row["request_ms"] / row["page_ms"] for row in rows)
    assert "Llama-8B" in "".join(lines({"cost": rows}))


@pytest.mark.parametrize(("transport", "path"), [("nixl", "shared-slots"), ("tcp", "tcp")])
async def test_one_more_transfer_is_timed_with_and_without_others_waiting(
    monkeypatch, transport, path
):
    monkeypatch.setattr(pair, "spawn", commands.on_this_loop(ScaleWorker))
    monkeypatch.setattr(scale, "_PROBES", 6)
    row = await scale.measure(3, 100, transport, rest=0.02)
    assert row["path"] == path
    assert min(*row["none_waiting"].values(), *row["all_waiting"].values()) > 0
    assert "3 peers and 100 waiting" in "".join(lines({"scale": [row]}))


async def test_the_other_libraries_deliver_every_byte_or_are_named_as_skipped():
    async with rivals.installed() as found:
        assert sorted([*found.contenders, *found.skipped]) == ["gloo", "mooncake"]
        assert "gloo" in found.contenders
        for name, (two, timer, _) in found.contenders.items():
            for shape in "DeepSeek MLA", 32768, 256 << 10:
                async with two.checked(name, shape, 24 << 20, seed=1):
                    assert await timer(two, "1", "") > 0


def test_the_other_libraries_run_on_the_tcp_link_alone(capsys, monkeypatch):
    monkeypatch.setattr(akv_bench, "FULL", ((32768,), 2, 0.01))
    assert main(["--only", "transfers", "--json", "--mib", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert ["gloo_gbps" in case for case in report["cases"]] == [False, True]
    assert ("mooncake_gbps" in report["cases"][1]) != ("mooncake" in report["skipped"])


@pytest.mark.parametrize(("longest", "status"), [(turns.LIMIT_MS, 0), (turns.LIMIT_MS + 1, 1)])
def test_a_turn_over_the_limit_fails_a_run_that_asks_for_turns(
    capsys, monkeypatch, longest, status
):
    async def measure(divisor):
        return {"A load": longest}

    monkeypatch.setattr(turns, "measure", measure)
    assert main(["--only", "turns"]) == status
    assert f"{longest:.1f} ms  A load" in capsys.readouterr().out


def test_equal_figures_give_an_equal_chart(tmp_path):
    pytest.importorskip("matplotlib")
    local = {"link": "local", "fragment_bytes": 4096, "akv_gbps": 2.0, "nixl_gbps": 1.0}
    cases = [
        local | {"path": "shared-slots"},
        local | {"link": "tcp", "path": "nixl", "gloo_gbps": 0.5},
    ]
    report = {"cases": cases, "models": [case | {"model": "A model"} for case in cases]}
    for name in "one.svg", "other.svg":
        chart.draw(report, tmp_path / name)
    drawn = (tmp_path / "one.svg").read_bytes()
    assert drawn == (tmp_path / "other.svg").read_bytes()
    assert {"akv", "gloo", "TCP", "A model"} <= set(ElementTree.fromstring(drawn).itertext())
    assert "4.00x" in "".join(lines({"models": report["models"]}))


@pytest.mark.parametrize(
    ("arguments", "missing", "complaint"),
    [
        ("--chart chart.svg", "matplotlib.figure", "needs matplotlib"),
        ("--chart chart.png", None, "ends in .svg"),
        ("--chart nowhere/chart.svg", None, "cannot write"),
        ("--chart chart.svg --only latency", None, "names neither"),
        ("--device cuda", None, "needs a GPU"),
        ("--device cuda --only scale", None, "only transfers, models and memory"),
    ],
)
def test_what_cannot_work_is_refused_before_any_measuring(
    capsys, monkeypatch, tmp_path, arguments, missing, complaint
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(pair, "spawn", None)
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    assert main(arguments.split()) == 2
    assert complaint in capsys.readouterr().err
