"""What bare NIXL does over verbs. An upgrade, or a card, that fails one of these needs a review.

The writer's memory holds ones and the receiver's zeros, so counting ones counts what has landed.
An agent moves only while a test calls into it, so between calls it is as good as frozen. Its device
is not: that goes on with what it has been given.
"""

import time

import pytest

from tests.support.bare_nixl import (
    DONE,
    PENDING,
    SIZE,
    Child,
    Host,
    connect,
    finish,
    linger,
    until,
    verbs,
    write,
)
from tests.support.slowdown import EMULATED
from tests.transports.nixl import test_assumptions as over_tcp

host, new_port = over_tcp.host, over_tcp.new_port

PIECE = 1024  # so that a write has far more pieces than a send queue holds

any_moment = pytest.mark.parametrize("moment", ["before the write", "halfway"])


@pytest.fixture
def network(port):
    return verbs(port.name)


def landed(receiver):
    """Count what has landed once the device has stopped. The receiver's agent is not called."""
    counts = [-1]

    def has_stopped():
        linger()
        counts.append(receiver.count(1))
        return counts[-1] == counts[-2]

    until(has_stopped)
    return counts[-1]


def stall(writer, receiver, remote):
    """Leave a write with some bytes landed, and the rest still with the writer's agent."""
    handle = writer.prepare(remote, piece=PIECE, backwards=True)

    def caught():
        state = writer.post(handle)
        until(lambda: receiver.count(1))
        if landed(receiver) < SIZE:
            return True
        assert finish(writer, handle, state=state) == DONE  # the device kept up, so try again
        receiver.fill(0)
        return False

    until(caught)
    return handle


def interrupt(writer, receiver, moment, action):
    """Call `action` at that moment of a write, and clear the receiver. Return the handle."""
    remote = connect(writer, receiver)
    handle = stall(writer, receiver, remote) if moment == "halfway" else writer.prepare(remote)
    action()
    receiver.fill(0)
    if moment != "halfway":
        writer.post(handle)
    return handle


def states_of(writer, handle, *hosts, seconds=0):
    """Give a write every chance to go on, and return the states in which it was seen."""
    states, end = set(), time.monotonic() + seconds
    while True:
        linger(writer, *hosts)
        states.add(writer.check(handle))
        if time.monotonic() > end:
            return states


# What must hold

test_done_means_that_every_byte_is_visible = over_tcp.test_done_means_that_every_byte_is_visible
test_a_probe_of_no_bytes_still_needs_an_answer = (
    over_tcp.test_a_probe_of_no_bytes_still_needs_an_answer
)


@any_moment
def test_destroying_the_receiving_agent_stops_a_write(host, new_port, network, wire, moment):
    """Rotation frees quarantined pages, although the next agent has registered the same memory."""
    receiver, writer = host(Host, network), host(Child, network, fill=1)
    successor = host(lambda config: Host(config, receiver.memory), network)
    handle = interrupt(writer, receiver, moment, receiver.destroy)
    assert DONE not in states_of(writer, handle, successor)
    assert landed(receiver) == 0

    wire.restart()
    assert write(writer, writer.prepare(connect(writer, successor)), successor) == DONE
    assert receiver.count(1) == SIZE
    assert writer.check(handle) != DONE
    wire.assert_rdma_carried(SIZE)


def test_destroying_the_receiving_agent_stops_what_the_device_already_has(host, network):
    """Here nothing waits for the device to go quiet, so the agent goes with packets under way."""
    receiver, writer = host(Host, network), host(Child, f"{network},ZCOPY_THRESH=1", fill=1)
    writer.begin("post", writer.prepare(connect(writer, receiver)))
    until(lambda: receiver.memory[0] == 1)
    receiver.destroy()
    receiver.fill(0)
    writer.result()
    linger(writer)
    assert landed(receiver) == 0


@pytest.mark.parametrize("zero_copy", ["", ",ZCOPY_THRESH=1"], ids=["default", "zero copy"])
@pytest.mark.parametrize("released", [False, True], ids=["handle kept", "handle released"])
def test_destroying_the_sending_agent_ends_the_reading_of_its_source(
    host, new_port, network, released, zero_copy
):
    """A write in doubt is revoked, and its source pages reused, by destroying the sending agent."""
    receiver, writer = host(Child, network), host(Host, network + zero_copy, fill=1)
    remote = connect(writer, receiver)
    handle = stall(writer, receiver, remote)
    assert writer.post(writer.prepare(remote)) == PENDING  # this gives the device more to read
    if released:
        writer.release(handle)
    writer.destroy()
    writer.fill(2)
    writer.open(new_port())
    linger(writer, receiver)
    assert landed(receiver) > 0
    assert receiver.count(2) == 0


def test_nothing_lands_once_a_killed_writer_has_exited(host, network):
    """Over TCP, bytes still land from a socket's buffer. Here its queue pairs end with it."""
    receiver, writer = host(Host, network), host(Child, f"{network},ZCOPY_THRESH=1", fill=1)
    remote = connect(writer, receiver)
    handle = stall(writer, receiver, remote)
    receiver.fill(0)
    writer.begin("check", handle)
    until(receiver.memory.any)
    writer.kill()
    receiver.fill(0)
    linger(receiver)
    assert landed(receiver) == 0


def test_a_receiver_has_to_call_its_agent_only_at_first_contact(host, network, wire):
    """So a receiver need not poll for writes, once a connection's probe has landed."""
    receiver, writer = host(Child, network), host(Host, network, fill=1)
    remote = writer.load(receiver.card())
    assert writer.post(first := writer.prepare(remote, 4096)) == PENDING
    assert states_of(writer, first) == {PENDING}
    assert receiver.count(1) == 0
    assert finish(writer, first, receiver) == DONE

    receiver.freeze()
    wire.restart()
    for piece in SIZE, 32 << 10:
        assert write(writer, writer.prepare(remote, piece=piece, backwards=True)) == DONE
    wire.assert_rdma_carried(2 * SIZE)
    receiver.thaw()
    assert receiver.count(1) == SIZE


def test_after_a_probe_of_no_bytes_the_receiver_need_make_no_call(host, network, wire):
    receiver, writer = host(Host, network), host(Child, network, fill=1)
    assert write(writer, writer.prepare(connect(writer, receiver))) == DONE
    assert receiver.count(1) == SIZE
    wire.assert_rdma_carried(SIZE)


def test_a_write_to_a_destroyed_agent_holds_up_no_call_and_no_other_peer(host, network, wire):
    """One thread serves every peer, and the agent must still close with that write in doubt."""
    gone, healthy, writer = host(Host, network), host(Host, network), host(Child, network, fill=1)
    handle = interrupt(writer, gone, "halfway", gone.destroy)
    assert DONE not in states_of(writer, handle)
    assert write(writer, writer.prepare(connect(writer, healthy)), healthy) == DONE
    assert (healthy.count(1), gone.count(1)) == (SIZE, 0)
    writer.destroy()
    wire.assert_rdma_carried(SIZE)


# What tells a writer nothing


@pytest.mark.skipif(not EMULATED, reason="a real card may report that its retries have run out")
def test_the_writer_of_a_destroyed_agent_sees_no_error_and_stays_pending(host, network):
    """So a sender cannot wait for NIXL to end a write. It has to destroy its own agent."""
    receiver, writer = host(Host, network), host(Child, network, fill=1)
    handle = interrupt(writer, receiver, "halfway", receiver.destroy)
    assert states_of(writer, handle, seconds=12) == {PENDING}


# What does not stop a write


@any_moment
@pytest.mark.parametrize("action", ["deregisters", "removes the writer"])
def test_a_receiver_that_deregisters_or_removes_the_writer_does_not_stop_it(
    host, network, moment, action
):
    """UCX keeps a registration in its cache after NIXL has given it up."""
    receiver, writer = host(Host, network), host(Child, network, fill=1)
    known_as = receiver.load(writer.card())
    act = receiver.deregister if action == "deregisters" else lambda: receiver.unload(known_as)
    assert finish(writer, interrupt(writer, receiver, moment, act), receiver) == DONE
    assert receiver.count(1) > 0


def test_releasing_a_pending_handle_does_not_stop_its_write(host, network, wire):
    receiver, writer = host(Host, network), host(Host, network, fill=1)
    writer.release(stall(writer, receiver, connect(writer, receiver)))
    until(lambda: receiver.memory[0] == 1 and receiver.count(1) == SIZE, writer)
    wire.assert_rdma_carried(SIZE)


# What stops a write, although akv does not rely on it


@any_moment
def test_deregistering_stops_a_write_if_the_registration_cache_is_off(host, network, moment):
    receiver, writer = host(Host, f"{network},RCACHE_ENABLE=n"), host(Child, network, fill=1)
    handle = interrupt(writer, receiver, moment, receiver.deregister)
    assert DONE not in states_of(writer, handle)
    assert landed(receiver) == 0
