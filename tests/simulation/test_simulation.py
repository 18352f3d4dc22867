"""Cores and copy engines under every fault at once, and bugs that show that the checks can fail."""

from collections import Counter
from functools import partial

import pytest

from akv.protocol import gateways, states
from tests.docs.diagrams import TABLES
from tests.simulation.bugs import BUGS
from tests.simulation.checks import Violation
from tests.simulation.storm import MENUS, Storm, run, scaled_down
from tests.simulation.world import Faults

pytestmark = pytest.mark.host_only

SEEDS = 600
RARE_SEEDS = [1806]  # a gather fails while an earlier chunk of its write is under way
MUST_HAPPEN = {
    *((path, step) for path in ("stream", "network") for step in ("in place", "from the pages")),
    *((path, "staged") for path in ("stream", "network", "exported")),
    *(
        pair
        for path in ("shared", "stream", "network", "exported")
        for pair in [(path, "gather"), (path, "scatter"), ("closed", path), ("path_failed", path)]
    ),
    "inline round",
    "several jobs in one slot",
    "bytes thrown away",
    "granted again from the middle",
    "layer before the rest",
}
every_menu = pytest.mark.parametrize("paths", MENUS, ids="+".join)


@pytest.fixture(autouse=True)
def small():
    with scaled_down():
        yield


@pytest.mark.timeout(480)  # it computes for most of a minute, and longer on a busy machine
def test_no_released_memory_is_touched_everything_returns_and_every_move_is_used(monkeypatch):
    moves, fire = set(), states.Machine.fire

    def record(machine, event):
        moves.add((machine.state, event))
        fire(machine, event)

    monkeypatch.setattr(states.Machine, "fire", record)
    seen = sum((run(seed).seen for seed in [*range(SEEDS), *RARE_SEEDS]), Counter())
    assert moves == {
        (state, e) for table in TABLES.values() for state in table for e in table[state]
    }
    assert set(seen) >= MUST_HAPPEN
    assert seen["untouched request"] > SEEDS


def test_a_seed_replays_its_run():
    assert run(7).trace == run(7).trace != run(8).trace


def serve(storm, count=4, apart=1.0):
    """Run a few requests that nothing cancels or hurries, and check that each is received."""
    for number in range(count):
        storm.world.later(number * apart, None, partial(storm.request, 100 + number, patient=True))
    storm.world.run(count * apart + 0.5)
    storm.settle()
    jobs = [job for node in storm.living for job in node.ended if job.ticket.attempt >= 100]
    assert [job.end.error for job in jobs if job.end.error] == []
    assert {job.ticket.attempt for job in jobs} >= set(range(100, 100 + count))


@every_menu
def test_without_faults_no_transfer_waits_for_a_timer(paths):
    """The clock is virtual. A lost wake-up would be hidden by the next heartbeat."""
    used = Counter()
    for seed in range(8):
        storm = Storm(seed, Faults(delay=0, step_delay=1e-5), paths, spread=1e-4)
        for number in range(6):
            storm.request(number, patient=True)
        storm.world.run(0.1)
        waiting = {job.ticket.attempt for node in storm.living for job in node.jobs.values()}
        assert waiting <= storm.world.touched, seed  # those for which a node had no pages
        assert not any(job.end.error for node in storm.living for job in node.ended), seed
        used += storm.world.seen
    assert all(used["peer_connected", path] for path in paths)


@every_menu
def test_a_sender_soon_forgets_a_receiver_that_closes_in_the_middle_of_its_writes(paths):
    for seed in range(8):
        storm = Storm(seed, Faults(delay=0, step_delay=1e-3), paths, spread=1e-3)
        leaver = storm.living[1]
        for number in range(4):
            storm.request(number, patient=True)
        storm.world.run(storm.rng.uniform(0.008, 0.02))
        leaver.step(lambda core: core.drain() or core.close())
        storm.world.run(1)
        rows = [row for node in storm.living for row in node.core.peers() if row.role == "receiver"]
        assert [row for row in rows if row.endpoint == leaver.endpoint] == [], seed


def test_a_lossy_network_alone_fails_no_transfer():
    for seed in range(30):
        serve(Storm(seed, Faults(loss=0.03, repeat=0.2, delay=0.03)))


@every_menu
@pytest.mark.parametrize("kind", ["rotate", "remap", "sever"])
def test_rotations_and_broken_sockets_alone_fail_no_transfer(kind, paths):
    seen = Counter()
    for seed in range(6):
        storm = Storm(seed, Faults(delay=0.01, step_delay=0.03), paths)
        for moment in range(4 if kind == "sever" else 24):
            storm.world.later(
                moment % 4 + storm.rng.random(), None, partial(storm.trouble, None, kind)
            )
        serve(storm)
        seen += storm.world.seen
    assert all(seen["peer_connected", path] for path in paths)
    assert seen["connection replaced"] >= 6


def test_on_a_link_too_slow_for_a_rotation_the_rotations_that_it_causes_die_down(monkeypatch):
    def rotations(seed):
        storm = Storm(seed, Faults(link_delay=9), ("network",), patience=600)
        storm.world.later(0.6, None, partial(storm.trouble, storm.living[1], "remap"))
        serve(storm, apart=0.01)
        return storm.world.seen["rotation_started", None]

    patient = sum(map(rotations, range(12)))
    monkeypatch.setattr(gateways, "_LONGEST_GRACE", 1)
    assert 24 < patient < sum(map(rotations, range(12)))


def test_restarted_and_thawed_peers_are_served_again():
    for seed in range(40):
        storm = Storm(seed)
        storm.blow()
        storm.calm()
        storm.world.run(10)  # by then, each session that the storm broke has been given up
        serve(storm)


@pytest.mark.parametrize("name", BUGS)
def test_the_checks_catch_a_planted_bug(monkeypatch, name):
    plant, symptom, paths = BUGS[name]
    plant(monkeypatch.setattr)
    with pytest.raises(Violation, match=symptom):  # noqa: PT012
        for seed in range(4 * SEEDS):
            run(seed, paths)
