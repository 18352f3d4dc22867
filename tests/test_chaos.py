"""A short run of the chaos harness, and proof that it can tell right from wrong."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos import config, recovery, report
from tests.chaos.member import Hold, Member, Record
from tests.chaos.network import Network, UnavailableError
from tests.chaos.recovery import Spell
from tests.chaos.schedule import schedule
from tests.chaos.traffic import reach
from tests.support.workers import PATHS


def chaos(*arguments):
    command = [sys.executable, "-m", "tests.chaos", "--json", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])
    return done.returncode, json.loads(done.stdout)


def test_faults_corrupt_nothing_and_leak_nothing():
    _, run = chaos("--seconds=15", "--seed=1")  # its exit status also depends on speed

    assert (run["corrupt"], run["leaked"], run["failures"]) == (0, 0, [])
    for path in PATHS:
        figures = run["paths"][path]
        assert figures["transfers"] > 24, path  # that many are made before and after the faults
        assert figures["faults"] >= figures["mid_write"] > 0, path
        assert figures["recoveries"] > figures["recoveries_cut_short"], path


def test_reusing_pages_at_the_outcome_is_caught():
    status, run = chaos("--seconds=60", "--seed=1", "--free-on-timeout")

    assert (status, run["failures"]) == (1, [])
    assert run["corrupt"] > 0


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_an_agent_that_was_made_while_its_link_was_down_is_replaced(side):
    try:
        network = Network(2)
    except UnavailableError as error:
        pytest.skip(f"this machine does not allow network namespaces: {error}")
    network.cut(0, carrier=False)
    members = [
        Member(config.Config(side, "tcp", network.address(n), 8, {}, network.options, ns), Record())
        for n, ns in enumerate(network.namespaces)
    ]
    try:
        await asyncio.gather(*(member.started() for member in members))
        network.mend(0)
        await reach(*(members if side == "sender" else members[::-1]), "req")
        assert members[0].record.counts["rotations"] > 0
    finally:
        for member in members:
            member.kill()
            await member.gone()
        network.close()


def test_the_harness_knows_every_path():
    assert list(config.PATHS) == list(PATHS)


def test_a_seed_fixes_the_faults_and_ten_minutes_have_a_thousand():
    def faults(seed):
        return [fault for path in PATHS for fault in schedule(seed, path, 600, links=True)]

    assert faults(1) == faults(1) != faults(2)
    assert len(faults(1)) >= 1000


@pytest.mark.parametrize(
    ("path", "kind", "fault", "victim", "seconds"),
    [
        ("local", "receive", "freeze", "peer", 1),
        ("local", "send", "freeze", "peer", 4),
        ("tcp", "receive", "freeze", "peer", 4),
        ("tcp", "send", "freeze", "owner", 1),
        ("tcp", "receive", "cut", "owner", 4),
        ("local", "receive", "freeze", "bystander", 4),
    ],
)
def test_recovery_is_timed_whenever_a_proof_can_be_had(path, kind, fault, victim, seconds):
    hold, spell = Hold(kind, "owner", "peer", 10, 14), Spell(fault, victim, start=9, thawed=13)
    assert recovery.seconds(hold, [spell], path) == seconds


@pytest.mark.parametrize(
    "spoil",
    [
        lambda record: record.counts.update(corrupt=1),
        lambda record: record.leaks.update(owner=1),
        lambda record: record.failures.append("a worker crashed"),
        lambda record: record.holds.update({0: Hold("send", "owner", "peer", 0, 5.1)}),
    ],
    ids=["corrupt", "leaked", "crashed", "slow"],
)
def test_any_of_these_fails_a_run(spoil):
    records = {path: Record() for path in PATHS}
    assert report.build(records)["passed"]
    spoil(records["tcp"])
    assert not report.build(records)["passed"]
