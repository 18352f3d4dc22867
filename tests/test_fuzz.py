"""Seeded damage to real packets: neither the decoder nor the core may raise anything else."""

import random
from collections import Counter

import msgspec
import pytest

import akv
from akv.protocol import wire
from akv.protocol.actions import Log
from akv.protocol.messages import Batch, Message, Packet
from tests.simulation.node import Node
from tests.simulation.storm import Storm, small_pieces
from tests.simulation.transport import Transport
from tests.simulation.world import Faults, World

NUMBERS = [0, 1, 2, 3, -1, 255, 2**31 - 1, 2**31, 2**61, 2**62 - 1, 2**64 - 1]
ODD = [None, True, 0.5, float("nan"), float("inf"), "", "x", "\0\x1b", b"", b"\xff" * 4, [], {}]


@pytest.fixture(scope="module")
def packets():
    """Every kind of packet and message, as a few storms really send them."""
    seen, transmit = {}, World.transmit

    def record(world, sender, to, data):
        packet = wire.decode(data)
        for part in packet, *(packet.messages if isinstance(packet, Batch) else ()):
            seen.setdefault(type(part), []).append(data)
        transmit(world, sender, to, data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(World, "transmit", record)
        for seed in range(30):
            storm = Storm(seed)
            storm.blow()
    seen[akv.protocol.messages.Reject] = [wire.HEADER + b"\x93\xa6Reject\xa1n\x92\xa1k\xa1c"]
    assert set(seen) == {*Packet.__args__, *Message.__args__}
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
    return wire.HEADER + msgspec.msgpack.encode(damage_value(rng, msgspec.msgpack.decode(data[4:])))


def test_the_decoder_gives_a_packet_or_a_protocol_error(packets):
    rng, results = random.Random(0), Counter()
    for _ in range(40_000):
        data = rng.choice([damage, damage_bytes])(rng, rng.choice(packets))
        try:
            packet = wire.decode(data)
        except akv.ProtocolError:
            results["refused"] += 1
        else:
            assert wire.decode(wire.encode(packet)) == packet
            results["decoded"] += 1
    assert min(results["refused"], results["decoded"]) > 4000


def test_the_core_survives_whatever_it_decodes(packets, monkeypatch):
    """These peers lie, so no byte moves and nothing is promised of the bytes."""
    transmit, perform, causes = World.transmit, Node._perform, Counter()

    def lie(world, sender, to, data):
        rng = world.rng
        if world.chance(0.03):  # a stranger's message, in this session and in turn
            ours, theirs = wire.decode(data), wire.decode(rng.choice(packets))
            if isinstance(ours, Batch) and isinstance(theirs, Batch):
                messages = theirs.messages[:4] + ours.messages[:28]
                data = wire.encode(msgspec.structs.replace(ours, messages=messages))
        transmit(world, sender, to, damage(rng, data) if world.chance(0.12) else data)

    def count(node, action):
        if isinstance(action, Log) and action.event == "peer_failed":
            causes[" ".join(filter(str.isalpha, action.fields["cause"].split()))[:30]] += 1
        perform(node, action)

    def submit(transport, job, ranges, check):
        transport.node.core.submitted(job.write)
        transport.world.soon(transport.node, lambda core: core.write_done(job.write))

    def probe(transport, action, connection):
        transport.node.core.connected(action.connection, None)

    def end(node, job, end):
        assert job.end is None, "an outcome changed"
        job.end = end

    monkeypatch.setattr(World, "transmit", lie)
    monkeypatch.setattr(Transport, "submit", submit)
    monkeypatch.setattr(Transport, "_probe", probe)
    monkeypatch.setattr(Node, "_perform", count)
    monkeypatch.setattr(Node, "_end", end)
    monkeypatch.setattr(Node, "_check_free_pages", lambda _: None)
    monkeypatch.setattr(Node, "_check_layers", lambda node, n: node.core.has_layer(n, 0))
    for seed in range(300):
        print("seed", seed)  # shown if it fails
        storm = Storm(seed, Faults(write_delay=0.01))
        with small_pieces():
            storm.blow()
            storm.world.run(10)
    assert len(causes) >= 10, causes
