"""The protocol core under every fault at once, and the bugs that show that its checks can fail."""

from functools import cache, partial

import pytest
from msgspec.structs import replace

from akv.planning.route import Route
from akv.protocol import actions, messages, states
from akv.protocol.core import Core
from akv.protocol.gateways import Gateways
from akv.protocol.messages import Fate
from akv.protocol.receiver import records
from akv.protocol.receiver.budget import Budget
from akv.protocol.receiver.grants import Grants
from akv.protocol.receiver.receives import Receives
from akv.protocol.receiver.sessions import ReceiverSession
from akv.protocol.request import Request
from akv.protocol.sender import records as sender_records
from akv.protocol.sender import sends
from tests.simulation import node as nodes
from tests.simulation import storm as scenarios
from tests.simulation.storm import Storm, run, small_pieces
from tests.simulation.world import Faults
from tests.test_states import TABLES

pytestmark = pytest.mark.host_only

SEEDS = 500  # in each of four runs


@pytest.fixture(autouse=True)
def routes_compiled_once(monkeypatch):
    """Seeds draw from a few layouts, and compiling is an eighth of a run."""
    compiled = cache(Route)
    for side in "sender", "receiver":
        monkeypatch.setattr(f"akv.protocol.{side}.sessions.Route", compiled)


@pytest.mark.parametrize("first", range(0, 4 * SEEDS, SEEDS))
def test_no_released_page_is_touched_everything_returns_and_every_move_is_used(monkeypatch, first):
    seen, move = set(), states.Machine.move

    def record(machine, state):
        seen.add((machine.state, state))
        move(machine, state)

    monkeypatch.setattr(states.Machine, "move", record)
    successes = 0
    for seed in range(first, first + SEEDS):
        ended = [job for node in run(seed).nodes for job in node.ended]
        successes += sum(job.have is not None and job.end.error is None for job in ended)
    assert successes > SEEDS
    assert seen == {(a, b) for table in TABLES.values() for a in table for b in table[a]}


def test_the_same_holds_where_transports_reach_only_slots(monkeypatch):
    def only_slots(node):
        return ":1#" in node.endpoint

    def perform(node, action):
        if isinstance(action, actions.StartWrite) and only_slots(node):
            assert getattr(action.target, "slot", None) is not None, "it read its pages"
        if isinstance(action, actions.Allow) and only_slots(node):
            assert action.slot is not None, "it granted its pages"
        usual(node, action)

    def profile(*fields):
        made = messages.Profile(*fields)
        return replace(made, staging=replace(made.staging, required=only_slots(made)))

    usual = nodes.Node._perform
    monkeypatch.setattr(nodes.Node, "_perform", perform)
    monkeypatch.setattr(nodes, "Profile", profile)
    ended = [job for seed in range(60) for node in run(seed).nodes for job in node.ended]
    assert sum(job.have is not None and job.end.error is None for job in ended) > 60


def test_a_seed_replays_its_run():
    assert run(7).trace == run(7).trace != run(8).trace


def survive(storm):
    """Run a few requests that nothing cancels or hurries, and say whether all were received."""
    before = {job for node in storm.living for job in node.ended}
    for number in range(100, 104):
        storm.world.later((number - 100) * 5, None, partial(storm.request, number, gentle=True))
    storm.world.run(21)
    storm.settle()
    ended = [job for node in storm.living for job in node.ended if job not in before]
    receives = [job for job in ended if job.have is not None and job.ticket.attempt >= 100]
    assert [job.end.error for job in receives if job.end.error] == []
    return {job.ticket.attempt for job in receives} == {100, 101, 102, 103}


def test_a_lossy_network_alone_fails_no_transfer():
    for seed in range(30):
        storm = Storm(seed, Faults(loss=0.03, repeat=0.2, delay=0.03))
        assert survive(storm), seed


def test_rotations_alone_fail_no_transfer():
    def rotate(node):
        for gateways in node.core._grants.inlets, node.core._writes.outlets:
            if gateways._all and node.world.chance(0.5):
                gateways.retire(node.world.rng.choice(list(gateways._all.values())))

    rotations = 0
    for seed in range(60):
        storm = Storm(seed, Faults(delay=0.01, write_delay=0.03))
        for _ in range(40):
            moment = 5 * storm.rng.randrange(4) + storm.rng.uniform(0.2, 1)
            storm.at(moment, storm.rng.choice(list(storm.world.listening)), rotate)
        with small_pieces():
            assert survive(storm), seed
        rotations += sum(step[2] == "closed" for step in storm.world.trace)
    assert rotations > 500


def test_restarted_and_thawed_peers_are_served_again():
    for seed in range(100):
        storm = Storm(seed)
        storm.blow()
        storm.calm()
        storm.world.run(10)  # by then, each session that the storm broke has been given up
        assert survive(storm), seed


def free_on_timeout(patch):
    patch(Request, "add_accessor", lambda *_: None)
    patch(Request, "drop_accessor", lambda *_: None)


def trust_an_error_status(patch):
    def over(core, write, *_):
        if (record := core._writes._writes.get(write)) is not None:
            record.machine.state = states.WriteState.ADMITTED
            record.connection.outlet.accesses.pop(record)
            core._writes._settle(record, states.WriteState.NOT_SUBMITTED)

    done = Core.write_done
    patch(Core, "write_failed", over)
    patch(Core, "write_done", lambda core, n: n in core._writes._writes and done(core, n))


def ignore_the_attempt(patch):
    patch(sends, "id_of", lambda ticket: (ticket.key, 0))
    patch(sender_records.Claim, "ticket_id", property(lambda claim: (claim.wish.key, 0)))


def trust_the_writers_revocation(patch):
    on_report = Receives.on_report

    def credulous(self, feed, number, fate, *_):
        on_report(self, feed, number, Fate.NOT_SUBMITTED if fate is Fate.REVOKED else fate)

    patch(Receives, "on_report", credulous)


def trust_a_rotation_on_any_path(patch):
    patch(records, "revokes", lambda *_: True)


def trust_a_rotation_before_it_is_over(patch):
    def pursue(self, grant):
        self.inlets.retire(grant.inlet)
        self._context.timers.cancel(grant.timer)
        self._revoke(grant)

    patch(Grants, "pursue", pursue)


def take_silence_for_death(patch):
    closing = ReceiverSession._closing

    def presume(self, failure, *, recoverable):
        closing(self, failure, recoverable=recoverable)
        self._report_from(0, Fate.REVOKED)

    patch(ReceiverSession, "_closing", presume)
    patch(scenarios, "PATHS", ["mapped"])  # the one path on which it matters


def forget_the_budget(patch):
    patch(Budget, "_fits", lambda *_: True)


def never_rotate(patch):
    patch(Gateways, "close_retired", lambda _: None)


def drop_a_report(patch):
    post = sender_records.Session.post

    def forgetful(self, message):
        if not (isinstance(message, messages.Report) and message.fate is Fate.REVOKED):
            post(self, message)

    patch(sender_records.Session, "post", forgetful)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (free_on_timeout, "after its release"),
        (trust_an_error_status, "after its release"),
        (ignore_the_attempt, "wrong (bytes|payload)"),
        (trust_the_writers_revocation, "after its release"),
        (trust_a_rotation_on_any_path, "after its release"),
        (trust_a_rotation_before_it_is_over, "after its release"),
        (take_silence_for_death, "after its release"),
        (forget_the_budget, "over budget"),
        (never_rotate, "still held"),
        (drop_a_report, "still held"),
    ],
)
def test_the_checks_catch_a_planted_bug(monkeypatch, plant, symptom):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom):  # noqa: PT012
        for seed in range(4 * SEEDS):
            run(seed)
