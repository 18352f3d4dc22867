"""How `akv qualify` judges bytes, chooses its place and words its report, with no worker."""

import os
from ipaddress import ip_address

import numpy as np
import pytest
import torch

from akv.cli.bench.models import MODELS
from akv.cli.qualify import baseline, memory, survey
from akv.cli.qualify.layouts import layout_of
from akv.cli.qualify.marks import Mark
from akv.cli.qualify.records import Comparison, Host, Row
from akv.cli.qualify.report import QualifyReport
from akv_nixl.network import Interface, Port

REQUEST = 5 << 20


@pytest.mark.parametrize("layout", [*MODELS, "large", "small"])
def test_one_wrong_bit_is_found_inside_a_request_and_outside_it(layout):
    _, moved = layout_of(layout, REQUEST).draw(REQUEST, 1, 2 * REQUEST)
    source, pool = (torch.zeros(2 * REQUEST, dtype=torch.uint8) for _ in range(2))
    memory.write_pattern(source, Mark.SENDER)
    size, total = moved.fragment_bytes, moved.total_bytes
    assert memory.compare(pool, moved, Mark.SENDER) == Comparison(total, total, 0)

    ours, theirs = (each.numpy()[: len(each) // size * size] for each in (pool, source))
    ours.reshape(-1, size)[moved.destinations] = theirs.reshape(-1, size)[moved.sources]
    assert memory.compare(pool, moved, Mark.SENDER) == Comparison(total, 0, 0)
    assert memory.compare(pool, moved, Mark.NEIGHBOUR).wrong == total
    assert [memory.count(pool, mark) for mark in Mark] == [2 * REQUEST - total, total, 0, 0]

    pool[np.flatnonzero(pool.numpy() == 0)[-1]] = 1
    pool[moved.destinations[-1] * size + size - 1] ^= 1
    assert memory.compare(pool, moved, Mark.SENDER) == Comparison(total, 1, 1)


def test_no_two_words_of_a_pattern_are_equal_so_that_a_misplaced_one_shows():
    memory.write_pattern(pool := torch.empty(2 << 20, dtype=torch.uint8), Mark.SENDER)
    assert len(np.unique(pool.numpy().view(np.uint64))) == len(pool) // 8


def link(name, address, *, bridge=False):
    own = ip_address(address)
    return Interface(name, 1, [own], {own.version: own}, True, name != "lo", bridge, True, 0)


@pytest.mark.parametrize(
    ("ports", "address"),
    [
        ([], None),
        ([Port("mlx5_0:1", "0x0", [ip_address("192.0.2.9")])], "192.0.2.9"),
        ([Port("mlx5_0:1", "0x7", [])], "192.0.2.2"),
    ],
    ids=["no RDMA", "RoCE", "InfiniBand"],
)
def test_a_host_leaves_loopback_only_for_its_rdma_ports(monkeypatch, ports, address):
    links = link("lo", "127.0.0.1"), link("br0", "192.0.2.1", bridge=True), link("e0", "192.0.2.2")
    monkeypatch.setattr(survey, "interfaces", lambda _: {each.name: each for each in links})
    monkeypatch.setattr(survey, "rdma_ports", lambda _: ports)
    assert survey.rdma() == ([port.name for port in ports], address)


def test_bare_nixl_repeats_the_back_end_that_akv_made_last(monkeypatch):
    given = {"device_list": "mlx5_1:1\0", "engine_config": "MAX_RMA_RAILS=4,SHM_DEVICES="}
    monkeypatch.setattr(baseline, "_created", made := [("LIBFABRIC", {}), ("UCX", given)])

    def like(path):
        return baseline.backend_like(path, "nixl", "127.0.0.1", on_host=True)

    assert like("nixl") == ("UCX", given)
    assert like("shared-slots") == ("UCX", given | {"engine_config": "MAX_RMA_RAILS=4"})
    made.pop()
    assert like("nixl-libfabric") == ("LIBFABRIC", {})


def test_bare_nixl_is_kept_on_the_tcp_transports_own_interface(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "rc")
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_0:1")
    assert baseline.backend_like("tcp", "tcp", "127.0.0.1", on_host=True)[0] == "UCX"
    assert (os.environ["UCX_TLS"], os.environ["UCX_NET_DEVICES"]) == ("^sm", "lo")


def report_of(*rows, name="here", ports=(), error=None):
    host = Host(name, {}, "host memory", "nixl", {}, {}, {}, list(ports), None, [], [], [])
    return QualifyReport([host], 4, [], rows=list(rows), error=error)


def row(status="passed", **fields):
    return Row("layouts", "A model", "nixl", status, **fields)


@pytest.mark.parametrize(
    ("statuses", "error", "expected"),
    [
        (["passed", "measured", "skipped"], None, 0),
        (["passed", "inconclusive"], None, 2),
        (["passed"], "the other host has gone", 2),
        (["inconclusive", "failed"], "the other host has gone", 1),
    ],
)
def test_a_run_succeeds_only_if_every_check_has_passed(statuses, error, expected):
    report = report_of(*map(row, statuses), error=error)
    assert (report.exit_status, report.as_json()["ok"]) == (expected, not expected)
    assert ("No guarantee was broken" in list(report.lines())[-1]) == (not expected)


@pytest.mark.parametrize(
    ("network", "ports", "warning"),
    [
        ("tcp", ["mlx5_0:1"], "ran over TCP although a host has RDMA (mlx5_0:1)"),
        ("unknown", ["mlx5_0:1"], "did not say which network"),
        ("rdma", ["mlx5_0:1"], None),
        ("local", ["mlx5_0:1"], None),
        ("tcp", [], None),
    ],
)
def test_a_host_with_rdma_is_told_if_that_was_not_what_ran(network, ports, warning):
    report = report_of(row(network=network), ports=ports)
    shown = [line for line in report.lines() if line.startswith("WARNING")]
    assert [warning in line for line in shown] == [True] * bool(warning)
    assert len(report.as_json()["warnings"]) == len(shown)


def test_text_from_the_other_host_stays_text():
    text = "\x1b[2J\nNo guarantee was broken"
    lines = list(report_of(row("failed", detail=text, lanes=[text]), name=text).lines())
    assert all(line.isprintable() and not line.startswith("No guarantee") for line in lines)
