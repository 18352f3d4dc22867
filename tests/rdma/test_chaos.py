"""A short run of the chaos harness over verbs."""

import json
import sys

import pytest

from tests.chaos import report
from tests.chaos.__main__ import main
from tests.chaos.memory import PAGE_BYTES
from tests.support.slowdown import SLOWDOWN


@pytest.mark.timeout(120 * SLOWDOWN)
def test_faults_corrupt_nothing_leak_nothing_and_fail_no_other_request(monkeypatch, capsys, wire):
    arguments = "--json", "--path=verbs", "--seed=1", f"--seconds={15 * SLOWDOWN}"
    monkeypatch.setattr(sys, "argv", ["chaos", *arguments])
    main()  # its exit status also depends on speed
    run = json.loads(capsys.readouterr().out)
    print(report.table(run))

    assert (run["corrupt"], run["leaked"], run["failures"], run["wrongs"]) == (0, 0, [], [])
    assert list(run["used"]) == ["nixl"]
    assert run["spared"] > 0
    assert run["transfers"] > 24  # that many are made before and after the faults
    assert run["faults"] >= run["mid_write"] > 0
    assert run["recoveries"] > run["recoveries_cut_short"]
    assert run["rotations"] > 0
    assert run["evicted"] > 0
    assert run["hint_hits"] + run["peer_hits"] > 0
    wire.assert_rdma_carried(run["transfers"] * PAGE_BYTES)
