"""A short run of the chaos harness, and proof that it can tell right from wrong."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager, closing

import pytest

from tests.chaos import config, excuses, recovery, report
from tests.chaos.__main__ import main
from tests.chaos.excuses import Patient
from tests.chaos.member import Hold, Member, Record
from tests.chaos.network import Network, UnavailableError, loopback_address
from tests.chaos.recovery import Spell
from tests.chaos.schedule import schedule
from tests.chaos.traffic import reach
from tests.support.workers import PATHS, name_of


@pytest.fixture
def chaos(monkeypatch, capsys):
    """Runs the harness here, where its workers come from a fork server that has started."""

    def chaos(*arguments):
        monkeypatch.setattr(sys, "argv", ["chaos", "--json", *arguments])
        return main(), json.loads(capsys.readouterr().out)

    return chaos


@asynccontextmanager
async def running(members):
    try:
        await asyncio.gather(*(member.started() for member in members))
        yield
    finally:
        for member in members:
            member.kill()
            await member.gone()


def test_faults_corrupt_nothing_leak_nothing_and_fail_no_other_request(chaos):
    _, run = chaos("--seconds=15", "--seed=1")  # its exit status also depends on speed

    assert (run["corrupt"], run["leaked"], run["failures"], run["wrongs"]) == (0, 0, [], [])
    for path in PATHS:
        figures = run["paths"][path]
        assert list(figures["used"]) == [name_of(path)]
        assert figures["spared"] > 0, path
        assert figures["transfers"] > 24, path  # that many are made before and after the faults
        assert figures["faults"] >= figures["mid_write"] > 0, path
        if name_of(path) != "shared-slots":  # there, most are released with their outcome
            assert figures["recoveries"] > figures["recoveries_cut_short"], path


def test_reusing_pages_at_the_outcome_is_caught(chaos):
    status, run = chaos("--seconds=60", "--seed=1", "--free-on-timeout", "--path=tcp")

    assert (status, run["failures"]) == (1, [])
    assert run["corrupt"] > 0


def test_failing_requests_that_no_fault_touched_is_caught(chaos):
    status, run = chaos("--seconds=60", "--seed=1", "--fail-together", "--path=local")

    assert (status, run["failures"], run["corrupt"]) == (1, [], 0)
    assert run["wronged"] > 0


@pytest.mark.host_only
async def test_a_session_on_another_path_is_caught():
    record, unstaged = Record(), {"staging_bytes": 0}  # which leaves only the network
    members = [
        Member(config.Config("local", "local", loopback_address(number), 8, unstaged), record)
        for number in range(2)
    ]
    async with running(members):
        await reach(*members, "req")
    assert set(record.failures) == {"local: a session uses the path nixl, and not shared-slots"}


@pytest.mark.parametrize("side", ["sender", "receiver"])
async def test_an_agent_that_was_made_while_its_link_was_down_is_replaced(side):
    try:
        network = Network(2)
    except UnavailableError as error:
        pytest.skip(f"this machine does not allow network namespaces: {error}")
    network.cut(0, carrier=False)

    def member(number, **place):
        address, namespace = network.address(number, **place), network.namespaces[number]
        place = config.Config(side, "tcp", address, 8, {}, network.options, namespace)
        return Member(place, Record())

    subject, neighbour, stranger = members = member(0), member(0, port=5601), member(1)
    order = slice(None, None, 1 if side == "sender" else -1)
    with closing(network):
        async with running(members):
            await reach(*[subject, neighbour][order], "opens its agent")
            network.mend(0)
            await reach(*[subject, stranger][order], "req")
    assert subject.record.counts["rotations"] > 0
    assert (list(subject.record.used), subject.record.failures) == (["nixl"], [])


def test_the_harness_knows_every_path():
    names = {path: config.name_of(path, config.default_device()) for path in config.PATHS}
    assert names == {path: name_of(path) for path in PATHS}


def test_a_seed_fixes_the_faults_and_ten_minutes_have_a_thousand():
    def faults(seed):
        return [fault for path in PATHS for fault in schedule(seed, path, 600, links=True)]

    assert faults(1) == faults(1) != faults(2)
    assert len(faults(1)) >= 1000


@pytest.mark.parametrize(
    ("kind", "fault", "victim", "seconds"),
    [
        ("receive", "freeze", "peer", 4),
        ("send", "freeze", "peer", 4),
        ("send", "freeze", "owner", 1),
        ("receive", "cut", "owner", 4),
        ("receive", "freeze", "bystander", 4),
    ],
)
def test_recovery_is_timed_whenever_its_holder_runs(kind, fault, victim, seconds):
    hold, spell = Hold(kind, "owner", "peer", 10, 14), Spell(fault, victim, start=9, thawed=13)
    assert recovery.seconds(hold, [spell]) == seconds


@pytest.mark.parametrize(
    ("faults", "excused"),
    [
        ([("kill", "bystander", 10, 10.1), ("freeze", "bystander", 9, 15)], False),
        ([("kill", "sender", 10.5, 10.6)], True),
        ([("kill", "sender", 12, 12.1)], False),
        ([("freeze", "receiver", 10, 11.2)], False),
        ([("freeze", "receiver", 9, 10.2), ("freeze", "sender", 10.2, 11.4)], True),
        ([("freeze", "sender", 5, 9.5)], True),
        ([("freeze", "sender", 3, 8)], False),
        ([("cut", "sender", 10, 10.3)], False),
        ([("cut", "sender", 3, 8)], True),
    ],
)
def test_only_the_end_or_a_long_silence_of_its_own_workers_excuses_a_request(faults, excused):
    spells = [Spell(kind, victim, start, stop, stop) for kind, victim, start, stop in faults]
    request = Patient("req", ("sender", "receiver"), 10, 11.5, "an error")
    assert excuses.is_excused(request, spells) == excused


@pytest.mark.parametrize(
    "spoil",
    [
        lambda record: record.counts.update(corrupt=1),
        lambda record: record.leaks.update(owner=1),
        lambda record: record.failures.append("a worker crashed"),
        lambda record: record.holds.update({0: Hold("send", "owner", "peer", 0, 5.1)}),
        lambda record: record.patients.append(Patient("req", ("a", "b"), 0, 1, "an error")),
    ],
    ids=["corrupt", "leaked", "crashed", "slow", "wronged"],
)
def test_any_of_these_fails_a_run(spoil):
    records = {path: Record() for path in PATHS}
    assert report.build(records)["passed"]
    spoil(records["tcp"])
    assert not report.build(records)["passed"]
