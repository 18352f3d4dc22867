"""Seeded damage to real packets and signals. Nothing may crash, or touch memory not its own."""

import random
from collections import Counter

import msgspec
import pytest

import akv
from akv.copy import orders, signals
from akv.protocol import wire
from akv.protocol.actions import Log
from akv.protocol.messages import Batch, ClaimMessage, GrantMessage, Loan, Message, Packet
from tests.simulation.node import Node
from tests.simulation.storm import Storm, scaled_down
from tests.simulation.threads import Thread
from tests.simulation.world import Faults, World
from tests.support.tap import HEADER, VERSION

NUMBERS = [0, 1, 2, 3, -1, 255, 2**31 - 1, 2**31, 2**61, 2**62 - 1, 2**64 - 1]
ODD = [None, True, 0.5, float("nan"), float("inf"), "", "x", "\0\x1b", b"", b"\xff" * 4, [], {}]


@pytest.fixture(scope="module", autouse=True)
def small():
    with scaled_down():
        yield


@pytest.fixture(scope="module")
def packets():
    """Every kind of packet and message, as a few storms really send them."""
    seen, transmit = {}, World.transmit

    def record(world, sender, to, data):
        packet = wire.decode(data)
        for part in packet, *(packet.messages if isinstance(packet, Batch) else ()):
            seen.setdefault(type(part), []).append(data)
            if grant := part if isinstance(part, GrantMessage) else getattr(part, "early", None):
                seen.setdefault((type(part), type(grant.target)), []).append(data)
        transmit(world, sender, to, data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(World, "transmit", record)
        for seed in range(30):
            storm = Storm(seed)
            storm.blow()
    seen[akv.protocol.messages.Reject] = [HEADER + b"\x93\xa6Reject\xa1n\x93\xa1k\xa1c\xa1r"]
    grants = (GrantMessage, Loan), (GrantMessage, bytes), (ClaimMessage, Loan)
    assert set(seen) == {*Packet.__args__, *Message.__args__, *grants}
    return [data for examples in seen.values() for data in examples[:5]]


def damage_bytes(rng, data):
    at = rng.randrange(len(data))
    return (
        data[:at]
        + rng.randbytes(rng.choice([0, 1, 1, 4]))
        + data[at + rng.choice([0, 1, 1, 999]) :]
    )


def damage_value(rng, value):
    """Change one thing somewhere in `value`, mostly into something of the same type."""
    if isinstance(value, list) and value and rng.random() < 0.93:
        at = max(rng.randrange(len(value)), rng.randrange(len(value)))
        inner = [] if rng.random() < 0.05 else [damage_value(rng, value[at])]
        return [
            *value[:at],
            *inner,
            *(value[at : at + 1] * (rng.random() < 0.05)),
            *value[at + 1 :],
        ]
    if isinstance(value, list) and value:
        return rng.choice([value * 2, value[::-1], value[1:]])
    if type(value) is int and rng.random() < 0.9:
        return rng.choice([*NUMBERS, *[max(value - 1, 0), min(value + 1, 2**63)] * 4])
    return rng.choice(ODD)


def damage(rng, data):
    return HEADER + msgspec.msgpack.encode(damage_value(rng, msgspec.msgpack.decode(data[4:])))


def test_the_decoder_gives_a_packet_or_a_protocol_error(packets):
    rng, results = random.Random(0), Counter()
    for _ in range(40_000):
        data = rng.choice([damage, damage_bytes])(rng, rng.choice(packets))
        try:
            packet = wire.decode(data)
        except akv.ProtocolError:
            results["refused"] += 1
        else:
            assert wire.decode(wire.encode(packet, VERSION)) == packet
            results["decoded"] += 1
    assert min(results["refused"], results["decoded"]) > 4000


def blow(seeds):
    """These peers lie, so nothing is promised of the bytes, nor of where a peer's own writes land.

    What each node itself reads and stores is checked as ever.
    """
    for seed in seeds:
        print("seed", seed)  # shown if it fails
        storm = Storm(seed, Faults(step_delay=0.01))
        storm.world.honest = False
        storm.blow()
        storm.world.run(10)
        yield storm


def words(cause):
    return " ".join(filter(str.isalpha, cause.split()))


def test_the_core_survives_whatever_it_decodes(packets, monkeypatch):
    transmit, perform, causes = World.transmit, Node._perform, Counter()

    def lie(world, sender, to, data):
        rng = world.rng
        if world.chance(0.03):  # a stranger's message, in this session and in turn
            ours, theirs = wire.decode(data), wire.decode(rng.choice(packets))
            if isinstance(ours, Batch) and isinstance(theirs, Batch):
                messages = theirs.messages[:4] + ours.messages[:28]
                data = wire.encode(msgspec.structs.replace(ours, messages=messages), VERSION)
        transmit(world, sender, to, damage(rng, data) if world.chance(0.12) else data)

    def count(node, action):
        if isinstance(action, Log) and action.event == "peer_failed":
            causes[words(action.fields["cause"])[:30]] += 1
        perform(node, action)

    monkeypatch.setattr(World, "transmit", lie)
    monkeypatch.setattr(Node, "_perform", count)
    list(blow(range(200)))
    assert len(causes) >= 10, causes


def test_the_copy_engines_survive_any_signal_and_give_everything_back(monkeypatch):
    rng, encode, emit, causes = random.Random(0), signals.encode, Thread.emit, Counter()

    def lie(signal):
        frame = encode(signal)
        if rng.random() < 0.01:
            return damage_bytes(rng, frame)
        fields = msgspec.msgpack.decode(frame)
        if rng.random() < 0.06:
            return msgspec.msgpack.encode(damage_value(rng, fields))
        if rng.random() < 0.12 and isinstance(signal, signals.Filled) and signal.chunks:
            chunk, at = rng.choice(fields[0]), rng.randrange(len(signals.Chunk._fields))
            chunk[at] = damage_value(rng, chunk[at])
        return msgspec.msgpack.encode(fields)

    def count(thread, event):
        if isinstance(event, orders.Broken) and event.violation:
            causes[words(event.cause)] += 1
        emit(thread, event)

    monkeypatch.setattr(signals, "encode", lie)
    monkeypatch.setattr(Thread, "emit", count)
    for storm in blow(range(100)):
        storm.calm()
        storm.close()
    checks = "is not its next", "does not fit", "not where it was", "not filled", "signal is"
    assert [check for check in checks if not any(check in cause for cause in causes)] == []
