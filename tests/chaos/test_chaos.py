"""A short run of the chaos harness, and proof that it can tell right from wrong."""

import asyncio
import json
import signal
import sys
from collections import Counter
from contextlib import asynccontextmanager, closing

import pytest

from tests.chaos import config, excuses, recovery, report
from tests.chaos.__main__ import main
from tests.chaos.cluster import BRIEF_SENDS, UNSTAGED
from tests.chaos.excuses import Patient
from tests.chaos.member import Hold, Member, Record, WorkerError
from tests.chaos.memory import PAGE_BYTES
from tests.chaos.network import Network, UnavailableError, loopback_address
from tests.chaos.prefixes import fetch_from, fill, new_text, publish
from tests.chaos.prompts import HEAD_PAGES
from tests.chaos.recovery import Spell
from tests.chaos.schedule import schedule
from tests.chaos.traffic import first_bytes, reach
from tests.support.slowdown import SLOWDOWN
from tests.support.workers import PATHS, name_of

# A chunk that fits in the sockets' buffers lands while its writer is frozen, and so is never late.
SMALL_BUFFERS = {"transport_options": {"engine_config": "TLS=tcp,TCP_SNDBUF=64K,TCP_RCVBUF=64K"}}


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
        assert figures["evicted"] > 0, path
        assert figures["hint_hits"] + figures["peer_hits"] > 0, path
    assert [name for name in (*report.COVERAGE, "mid_fetch") if not run[name]] == []


def test_reusing_pages_at_the_outcome_is_caught(chaos):
    status, run = chaos("--seconds=60", "--seed=1", "--free-on-timeout", "--path=tcp")

    assert (status, run["failures"]) == (1, [])
    assert run["corrupt"] > 0


def test_failing_requests_that_no_fault_touched_is_caught(chaos):
    status, run = chaos("--seconds=60", "--seed=1", "--fail-together", "--path=local")

    assert (status, run["failures"], run["corrupt"]) == (1, [], 0)
    assert run["wronged"] > 0


@asynccontextmanager
async def two_workers(bug, path="plain", **options):
    """Yield a source and a reader that have this bug, and a prompt that one has sent the other."""
    record, addresses = Record(), map(loopback_address, range(2))
    settings = UNSTAGED | {"slot_bytes": 1 << 20, "staging_bytes": 2 << 20, "spare_bytes": 1 << 20}
    options |= {"pages": config.TIER_PAGES, "settings": settings, "bug": bug}
    members = [
        Member(config.Config(name, path, address, **options), record)
        for name, address in zip(["source", "reader"], addresses, strict=True)
    ]
    async with running(members):
        yield *members, await fetch_from(*members)


def tries(record, symptom):
    """Go on until a check has found this. A freeze does not always leave a write under way."""
    for _ in range(12):
        yield
        if any(symptom in text for text in record.corruptions):
            return
    pytest.fail(f"no check said {symptom!r}, only {record.corruptions}")


async def freeze_in_mid_fetch(victim, source, reader, **limits):
    """Return the call of a fetch that is partly written. The test's timeout bounds the tries."""
    while True:
        await source.ask("settle")
        await publish(source, text := new_text(config.LONG_PAGES))
        asked = {"text": text, "source": source.config.listen, "pages": text.pages}
        fetch = reader.order("fetch", **asked, **limits, scattered=False, timeout=30, watched=True)
        if await fetch.started and (unfinished := await first_bytes(reader, fetch)):
            victim.child.signal(signal.SIGSTOP)
            await victim.child.halted()
            if unfinished():
                return fetch
            victim.child.signal(signal.SIGCONT)
        await fetch.ended


@pytest.mark.host_only
@pytest.mark.parametrize("bug", ["evict_pinned_pages", "unpin_at_the_outcome"])
async def test_reusing_a_tiers_pages_under_a_send_is_caught(bug):
    workers = two_workers(bug, "tcp", options=SMALL_BUFFERS, constants=BRIEF_SENDS)
    async with workers as (source, reader, _):
        for _ in tries(source.record, "changed under a send"):
            fetch = await freeze_in_mid_fetch(reader, source, reader)
            await asyncio.sleep(1.1 * SLOWDOWN)  # the send times out, and is not yet revoked
            await publish(source, new_text(config.TIER_PAGES))  # this takes every page that it may
            reader.child.signal(signal.SIGCONT)
            await fetch.ended
            await source.ask("settle")


@pytest.mark.host_only
async def test_releasing_a_fetchs_pages_before_its_receives_is_caught():
    workers = two_workers("release_before_the_receive", "tcp", options=SMALL_BUFFERS)
    async with workers as (source, reader, _):
        for _ in tries(reader.record, "pages changed"):
            fetch = await freeze_in_mid_fetch(source, source, reader, cancel_after=0.5)
            await fetch.ended
            while reader.memory.in_flux(fetch.started.result()["table"]):  # noqa: ASYNC110
                await asyncio.sleep(0.005)  # the reader's poison would cover an earlier write
            source.child.signal(signal.SIGCONT)
            await reader.ask("settle")
            await publish(reader, new_text(config.TIER_PAGES))  # this checks every free page


async def test_a_page_that_stays_pinned_is_caught():
    async with two_workers("never_unpin") as (source, _, text):
        await source.ask("settle", within=0)
        assert source.record.leaks.total() == text.pages * PAGE_BYTES
        with pytest.raises(WorkerError, match="source's tier took"):
            await fill(source)


async def test_a_token_that_is_reported_and_did_not_come_is_caught():
    async with two_workers("report_every_token") as (source, reader, _):
        assert not reader.record.corruptions
        await fetch_from(source, reader, new_text(HEAD_PAGES + 1))
        (corruption,) = reader.record.corruptions
        assert "some wrong" in corruption


@pytest.mark.parametrize("bug", ["fail_with_the_peer", "give_up_on_a_peer"])
async def test_a_reader_that_does_not_get_over_a_silent_peer_is_caught(bug):
    async with two_workers(bug) as (source, reader, text):
        source.child.signal(signal.SIGSTOP)
        await source.child.halted()
        with pytest.raises(WorkerError, match="source does not serve reader"):
            await fetch_from(source, reader, text, within=0)
        source.child.signal(signal.SIGCONT)
        if bug == "fail_with_the_peer":
            (failure,) = reader.record.failures[-1:]
            assert "a fetch or a publish failed" in failure
        else:
            with pytest.raises(WorkerError, match="source does not serve reader"):
                await fetch_from(source, reader, text, within=2)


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
        lambda record: record.corruptions.append("free pages changed"),
        lambda record: record.leaks.update(owner=1),
        lambda record: record.failures.append("a worker crashed"),
        lambda record: record.holds.update({0: Hold("send", "owner", "peer", 0, 5.1)}),
        lambda record: record.patients.append(Patient("req", ("a", "b"), 0, 1, "an error")),
        *(lambda record, name=name: record.prefixes.pop(name) for name in report.COVERAGE),
    ],
    ids=["corrupt", "leaked", "crashed", "slow", "wronged", *(f"no {x}" for x in report.COVERAGE)],
)
def test_any_of_these_fails_a_run(spoil):
    records = {path: Record(prefixes=Counter(report.COVERAGE)) for path in PATHS}
    assert report.build(records)["passed"]
    spoil(records["tcp"])
    assert not report.build(records)["passed"]
