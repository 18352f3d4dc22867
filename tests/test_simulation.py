"""The protocol core under lost, repeated and late packets, late writes, errors and freezes."""

from functools import partial

import pytest

import akv
from akv.protocol import states
from akv.protocol.messages import Intent, Report
from akv.protocol.receiver.grants import Grants
from akv.protocol.request import Request
from akv.protocol.sender.writes import Writes
from tests.support.simulation import Faults, Simulation
from tests.test_states import TABLES

NETWORK = {"loss": 0.2, "repeat": 0.2, "delay": 0.05}


def build(seed, faults):
    """Three whole workers, and two pipeline stages that send together."""
    sim = Simulation(seed, faults)
    whole = [sim.node(page_tokens=tokens) for tokens in (2, 2, 3)]
    stages = [sim.node(page_tokens=2, layers=1, first_layer=layer) for layer in (0, 1)]
    return sim, whole, stages


def request(sim, whole, stages, number):
    sources = stages if sim.chance(0.25) else [sim.rng.choice(whole)]
    endpoints, tokens = [source.endpoint for source in sources], sim.rng.choice([1, 7, 12, 90])
    # Keys repeat under other attempts and contents, so that confusing them shows as wrong bytes.
    ticket = akv.Ticket(
        f"r{number % 3}", source=endpoints, tokens=tokens, attempt=number, content=str(number)
    )
    return sources, ticket


def schedule(sim, node, earliest, latest, call):
    sim.later(sim.rng.uniform(earliest, latest), node, lambda _: call())


def cancel_one(sim, node):
    if node.jobs:
        node.core.cancel(sim.rng.choice(list(node.jobs)))


def freeze(sim, node):
    node.frozen_until = sim.now + sim.rng.uniform(0, 8)


def storm(seed):
    sim, whole, stages = build(seed, Faults(**NETWORK, write_delay=0.2, errors=0.02))
    rng = sim.rng
    for number in range(30):
        sources, ticket = request(sim, whole, stages, number)
        soon, seats = partial(schedule, sim, earliest=number, latest=number + 1), rng.randint(1, 2)
        for source in sources:
            soon(source, call=partial(source.send, ticket, seats, timeout=rng.choice([None, 1.5])))
        for node in rng.sample(whole, rng.randint(1, 2)):
            have = rng.choice([0, 0, 6 * (ticket.tokens // 12), ticket.tokens])
            intent = rng.choice([Intent.TAKE] * 6 + [Intent.EXPECT, Intent.DECLINE])
            soon(node, call=partial(node.receive, ticket, have, rng.choice([0.7, 8]), intent))
        for trouble, probability in (cancel_one, 0.6), (freeze, 0.08):
            if sim.chance(probability):
                node = rng.choice(whole + stages)
                soon(node, call=partial(trouble, sim, node))
    sim.run(32)
    sim.faults = Faults()
    sim.run(20)
    return sim


def check_everything_came_back(sim):
    for node in sim.nodes.values():
        assert not node.jobs, "memory is still held"
        assert not node.core.held()
        assert node.kv.written() == 0, "a page was written after its release"
        node.step(lambda core: core.drain() or core.close())
    sim.run(10)
    for node in sim.nodes.values():
        assert node.core.quiet


def test_no_released_page_is_touched_everything_returns_and_every_move_is_used(monkeypatch):
    seen, move = set(), states.Machine.move

    def record(machine, state):
        seen.add((machine.state, state))
        move(machine, state)

    monkeypatch.setattr(states.Machine, "move", record)
    successes = 0
    for seed in range(150):
        print("seed", seed)
        sim = storm(seed)
        check_everything_came_back(sim)
        ended = [job for node in sim.nodes.values() for job in node.ended]
        successes += sum(job.have is not None and job.end.error is None for job in ended)
    assert successes > 500
    assert seen == {(a, b) for table in TABLES.values() for a in table for b in table[a]}


@pytest.mark.parametrize("seed", range(10))
def test_a_lossy_network_alone_fails_no_transfer(seed):
    sim, whole, stages = build(seed, Faults(**NETWORK | {"loss": 0.05}))
    for number in range(10):
        sources, ticket = request(sim, whole, stages, number)
        receiver = sim.rng.choice([node for node in whole if node not in sources])
        soon = partial(schedule, sim, earliest=10 * number, latest=10 * number + 1)
        for source in sources:
            soon(source, call=partial(source.send, ticket, claim_timeout=30))
        soon(receiver, call=partial(receiver.receive, ticket, timeout=30))
    sim.run(140)
    ended = [job for node in sim.nodes.values() for job in node.ended]
    assert sum(job.have is not None for job in ended) == 10
    assert [job.end.error for job in ended] == [None] * len(ended)


def free_at_the_outcome(monkeypatch):
    monkeypatch.setattr(Request, "add_accessor", lambda *_: None)
    monkeypatch.setattr(Request, "drop_accessor", lambda *_: None)


def trust_an_error(monkeypatch):
    def report(self, write, cause):
        write.claim.inbox.session.post(Report(write.grant, done=True))
        self.done = lambda _: None

    monkeypatch.setattr(Writes, "doubt", report)


def never_settle_quarantine(monkeypatch):
    reported = Grants.reported
    monkeypatch.setattr(
        Grants,
        "reported",
        lambda self, grant, done: None if grant.claim.closed else reported(self, grant, done=done),
    )


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (free_at_the_outcome, "after its release|wrong bytes"),
        (trust_an_error, "after its release|wrong bytes"),
        (never_settle_quarantine, "still held"),
    ],
)
def test_the_checks_catch_a_planted_bug(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):  # noqa: PT012
        for seed in range(20):
            check_everything_came_back(storm(seed))
