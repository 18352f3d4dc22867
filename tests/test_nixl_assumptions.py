"""What akv's safety assumes of NIXL and UCX. An upgrade that fails one of these needs a review.

The writer's memory holds ones and the receiver's zeros, so counting ones counts what has landed.
"""

from contextlib import ExitStack

import pytest

from tests.support.bare_nixl import (
    DEFAULTS,
    DONE,
    PENDING,
    SIZE,
    TCP,
    Child,
    Host,
    connect,
    finish,
    linger,
    private_port,
    sockets,
    until,
    write,
)
from tests.support.ports import reset_on_close

DISCONNECTED = "nixlRemoteDisconnectError"

both_paths = pytest.mark.parametrize("config", [TCP, DEFAULTS], ids=["tcp", "same host"])
any_writer = pytest.mark.parametrize("config", [TCP, DEFAULTS], ids=["tcp", "default writer"])


@pytest.fixture
def new_port():
    with ExitStack() as stack:
        yield lambda: stack.enter_context(private_port())


@pytest.fixture
def host(new_port):
    """Makes hosts, here or in a child, each with an open agent."""
    with ExitStack() as stack:

        def host(kind, config, port=None, fill=None):
            made = kind(config)
            stack.callback(made.kill if kind is Child else made.destroy)
            made.open(port or new_port())
            if fill is not None:
                made.fill(fill)
            return made

        yield host


def stall(writer, receiver, remote):
    """Leave a TCP write with some bytes landed, some in socket buffers and the rest unsent."""
    handle = writer.prepare(remote)
    assert writer.post(handle) == PENDING
    until(lambda: receiver.memory[0] == 1, writer, receiver)
    linger(writer)
    assert writer.check(handle) == PENDING
    assert 0 < receiver.count(1) < SIZE
    return handle


def freeze_mid_copy(writer, receiver, remote):
    """Stop a same-host writer inside its post, with some bytes landed and the rest not."""
    handle = writer.prepare(remote, piece=1024)

    def caught():
        writer.begin("post", handle)
        until(lambda: receiver.memory[0] == 1)
        writer.freeze()
        if receiver.count(1) < SIZE:
            return True
        writer.thaw()  # it won the race, so try again
        assert finish(writer, handle, receiver, state=writer.result()) == DONE
        receiver.fill(0)
        return False

    until(caught)
    return handle


def stays_untouched(receiver):
    receiver.fill(0)
    linger(receiver)
    return not receiver.memory.any()


# What must hold


@both_paths
def test_done_means_that_every_byte_is_visible(host, config):
    """A writer reports a grant done on this status alone, and the receiver then uses the pages."""
    receiver, writer = host(Host, config), host(Child, config)
    remote = connect(writer, receiver)
    shapes = [
        (1, 1),
        (4096, 64),
        (1 << 16, 1 << 16),
        (1 << 20, 4096),
        (SIZE, 1 << 20),
        (SIZE, SIZE),
    ]
    for value, (size, piece) in enumerate(shapes * 3, 1):
        writer.fill(value)
        handle = writer.prepare(remote, size, piece)
        assert write(writer, handle, receiver) == DONE
        assert receiver.count(value) == size
        writer.release(handle)


@both_paths
def test_a_probe_of_no_bytes_still_needs_an_answer(host, config):
    """Otherwise it would not show that the connection leads to the agent on the card."""
    receiver, writer = host(Host, config), host(Child, config)
    probe = writer.prepare_probe(writer.load(receiver.card()))
    assert writer.post(probe) == PENDING
    linger(writer)
    assert writer.check(probe) == PENDING
    assert finish(writer, probe, receiver) == DONE


def test_bytes_that_only_a_socket_has_accepted_are_not_done(host):
    """A small grant fits in a socket buffer, and must not be reported done from there."""
    receiver, writer = host(Host, TCP), host(Host, TCP, fill=1)
    handle = writer.prepare(connect(writer, receiver), 4096)
    assert writer.post(handle) == PENDING
    linger(writer)
    assert (writer.check(handle), receiver.count(1)) == (PENDING, 0)
    until(lambda: receiver.count(1) == 4096, receiver)  # without the writer: they had been sent
    assert finish(writer, handle, receiver) == DONE


@any_writer
def test_destroying_a_tcp_receiving_agent_revokes_a_frozen_writer(host, new_port, config):
    """Rotation frees quarantined pages, and the receiver's own settings are enough for it."""
    receiver, writer = host(Host, TCP), host(Child, config, fill=1)
    handle = stall(writer, receiver, connect(writer, receiver))
    writer.freeze()

    receiver.destroy()
    assert receiver.count(1) < SIZE
    receiver.fill(0)
    receiver.open(new_port())
    writer.thaw()
    assert finish(writer, handle, receiver) == DISCONNECTED
    linger(writer, receiver)
    assert receiver.count(0) == SIZE

    assert write(writer, writer.prepare(connect(writer, receiver)), receiver) == DONE
    assert receiver.count(1) == SIZE
    assert writer.check(handle) == DISCONNECTED


@any_writer
@pytest.mark.parametrize("use", ["only a probe", "half a write"])
def test_a_used_connection_stays_dead_when_a_new_agent_takes_its_port(host, config, use):
    """Rotation is final for a connection whose probe has landed, whichever port comes next."""
    receiver, writer = host(Host, TCP), host(Host, config, fill=1)
    remote = connect(writer, receiver)
    early = [writer.prepare(remote, size) for size in [64, SIZE] * 10]
    if use == "half a write":
        stall(writer, receiver, remote)

    reset_on_close({receiver.port})
    receiver.destroy()
    receiver.fill(0)
    receiver.open(receiver.port)
    for handle in early:
        assert write(writer, handle, receiver) == DISCONNECTED
    for _ in range(3):
        linger(writer, receiver)
        for size in [64, SIZE] * 10:
            assert write(writer, writer.prepare(remote, size), receiver) == DISCONNECTED
    assert receiver.count(0) == SIZE

    assert write(writer, writer.prepare(connect(writer, receiver), 64), receiver) == DONE
    assert write(writer, writer.prepare(remote), receiver) == DISCONNECTED
    assert receiver.count(1) == 64


@pytest.mark.parametrize("released", [False, True], ids=["handle kept", "handle released"])
def test_destroying_a_sending_agent_frees_its_source_from_a_frozen_receiver(
    host, new_port, released
):
    """A write in doubt is revoked, and its source pages reused, by destroying the sending agent."""
    receiver, writer = host(Child, TCP), host(Child, TCP, fill=1)
    handle = writer.prepare(connect(writer, receiver))
    receiver.freeze()
    assert writer.post(handle) == PENDING
    linger(writer)
    assert writer.check(handle) == PENDING

    if released:
        writer.release(handle)
    writer.destroy()
    writer.fill(2)
    writer.open(new_port())
    receiver.thaw()
    until(lambda: receiver.count(0) < SIZE, receiver)
    linger(writer, receiver)
    assert receiver.count(2) == 0
    assert 0 < receiver.count(1) < SIZE


@both_paths
@pytest.mark.parametrize("role", ["writer", "receiver"])
def test_an_agent_is_destroyed_with_its_last_reference(host, new_port, config, role):
    """Dropping the reference is akv's only way to destroy an agent, and so to revoke anything."""
    peer = host(Child, config)
    port = new_port()
    before = sockets()
    here = host(Host, config, port)
    writer, receiver = (here, peer) if role == "writer" else (peer, here)
    writer.post(writer.prepare(connect(writer, receiver)))  # a handle must not keep it alive
    reference = here.reference()
    last = reference()

    here.destroy()
    assert sockets() - before
    del last
    assert reference() is None
    assert not sockets() - before


@pytest.mark.parametrize("first", ["writer", "receiver"])
def test_nothing_lands_on_one_host_once_the_writer_is_dead_and_the_agent_gone(
    host, new_port, first
):
    """Where a writer can reach our memory, its exit and a rotation together settle its grants."""
    receiver, writer = host(Host, DEFAULTS), host(Child, DEFAULTS, fill=1)
    freeze_mid_copy(writer, receiver, connect(writer, receiver))
    ends = {"writer": writer.kill, "receiver": receiver.destroy}
    ends.pop(first)()
    ends.popitem()[1]()
    assert 0 < receiver.count(1) < SIZE
    receiver.open(new_port())
    assert stays_untouched(receiver)


@pytest.mark.parametrize("first", ["writer", "receiver"])
def test_nothing_lands_on_one_host_once_both_agents_are_gone(host, new_port, first):
    """A living writer's revocation and a rotation together settle its grants."""
    receiver, writer = host(Host, DEFAULTS), host(Child, DEFAULTS, fill=1)
    remote = writer.load(receiver.card())  # a first write stays pending until it is answered
    for size, piece in (SIZE, 1 << 20), (4096, 64):
        assert writer.post(writer.prepare(remote, size, piece)) == PENDING
    assert receiver.count(1) > 0  # the writer does reach this memory without the receiver
    for end in (writer, receiver) if first == "writer" else (receiver, writer):
        end.destroy()
    receiver.fill(0)
    writer.fill(2)
    writer.open(new_port())
    receiver.open(new_port())
    linger(writer, receiver)
    assert receiver.count(0) == SIZE


@pytest.mark.parametrize(("size", "piece"), [(4096, 8), (SIZE, 4096), (SIZE, SIZE)])
def test_a_post_on_one_host_has_copied_everything_when_it_returns(host, size, piece):
    """Destroying the sending agent frees the source here too: no peer reads from it later."""
    receiver, writer = host(Host, DEFAULTS), host(Child, DEFAULTS, fill=1)
    # Its status may still be pending, while UCX waits for an answer from the receiver.
    assert writer.post(writer.prepare(connect(writer, receiver), size, piece)) in (DONE, PENDING)
    assert receiver.count(1) == size
    writer.destroy()
    writer.fill(2)
    assert stays_untouched(receiver)


@pytest.mark.parametrize("end", ["kill", "destroy"])
def test_a_failed_write_never_turns_into_done(host, end):
    """A handle in doubt is polled again, and a later DONE would be reported as a whole grant."""
    receiver, writer = host(Child, TCP), host(Host, TCP, fill=1)
    remote = connect(writer, receiver)
    handles = [writer.prepare(remote, size) for size in (64, SIZE, 64)]
    assert {writer.post(handle) for handle in handles} == {PENDING}
    assert receiver.count(1) == 0

    getattr(receiver, end)()
    successor = host(Host, TCP)
    assert {finish(writer, handle) for handle in handles} == {DISCONNECTED}
    other = connect(writer, successor)
    for _ in range(100):  # writes that succeed reuse whatever the failed ones gave back
        handle = writer.prepare(other, 64)
        assert write(writer, handle, successor) == DONE
        writer.release(handle)
        assert {writer.check(handle) for handle in handles} == {DISCONNECTED}


@both_paths
@pytest.mark.parametrize("used", [False, True], ids=["at first contact", "later"])
def test_a_frozen_receiver_holds_up_no_call_and_no_other_peer(host, config, used):
    """One thread serves every peer, so a call that waited for one would stop them all."""
    frozen, healthy = host(Child, config), host(Host, config)
    writer = host(Child, config, fill=1)  # so that a call that hangs fails the test in time
    card = frozen.card()
    remote = connect(writer, frozen) if used else None
    frozen.freeze()

    remote = remote or writer.load(card)
    handle = writer.prepare(remote)
    # On one host, a used connection may need nothing from the receiver.
    expected = (DONE, PENDING) if used and config == DEFAULTS else (PENDING,)
    assert writer.post(handle) in expected
    assert write(writer, writer.prepare(connect(writer, healthy)), healthy) == DONE
    assert healthy.count(1) == SIZE
    assert writer.check(handle) in expected
    writer.release(handle)
    writer.unload(remote)
    writer.destroy()


def test_a_frozen_writer_holds_up_no_other_writer(host):
    """A receiver keeps serving its other peers with half a message from one of them."""
    receiver, frozen, healthy = host(Host, TCP), host(Child, TCP, fill=1), host(Host, TCP, fill=2)
    stall(frozen, receiver, connect(frozen, receiver))
    frozen.freeze()
    linger(receiver)
    assert receiver.count(1) < SIZE
    assert write(healthy, healthy.prepare(connect(healthy, receiver)), receiver) == DONE
    assert receiver.count(2) == SIZE


@pytest.mark.parametrize(
    ("ours", "theirs", "environment", "unaided"),
    [
        pytest.param(DEFAULTS, DEFAULTS, None, SIZE, id="neither"),
        pytest.param(TCP, DEFAULTS, None, 0, id="the receiver"),
        pytest.param(DEFAULTS, TCP, None, 0, id="the writer"),
        pytest.param(TCP, DEFAULTS, "all", SIZE, id="the receiver, overridden"),
        pytest.param(DEFAULTS, DEFAULTS, "tcp", 0, id="the environment"),
    ],
)
def test_asking_for_tcp_keeps_a_writer_out_of_our_memory_unless_the_environment_differs(
    host, monkeypatch, ours, theirs, environment, unaided
):
    """Rotation alone revokes only on TCP, and akv knows the path only from these two settings."""
    writer = host(Child, theirs, fill=1)
    if environment:
        monkeypatch.setenv("UCX_TLS", environment)
    receiver = host(Host, ours)
    handle = writer.prepare(connect(writer, receiver))
    state = writer.post(handle)
    linger(writer)
    assert receiver.count(1) == unaided
    assert finish(writer, handle, receiver, state=state) == DONE
    assert receiver.count(1) == SIZE


# What does not stop a write


def test_releasing_a_pending_handle_does_not_stop_its_write(host):
    """akv keeps every handle until it has proof, and never takes a release for a cancellation."""
    receiver, writer = host(Host, TCP), host(Host, TCP, fill=1)
    writer.release(stall(writer, receiver, connect(writer, receiver)))
    until(lambda: receiver.memory[-1] == 1 and receiver.count(1) == SIZE, writer, receiver)


@both_paths
@pytest.mark.parametrize("action", ["deregisters", "removes the writer"])
def test_a_receiver_that_deregisters_or_removes_the_writer_does_not_stop_it(host, config, action):
    """Neither call settles a grant: memory in doubt stays held and registered."""
    receiver, writer = host(Host, config), host(Child, config, fill=1)
    known_as = receiver.load(writer.card())
    remote = connect(writer, receiver)
    handle = (stall if config == TCP else freeze_mid_copy)(writer, receiver, remote)

    if action == "deregisters":
        receiver.deregister()
    else:
        receiver.unload(known_as)
    assert receiver.count(1) < SIZE
    writer.thaw()
    state = PENDING if config == TCP else writer.result()
    assert finish(writer, handle, receiver, state=state) == DONE
    assert receiver.count(1) == SIZE


def test_removing_the_receiver_loses_the_evidence_but_does_not_stop_the_write(host):
    """A writer unloads a peer only when no write to it is in doubt."""
    receiver, writer = host(Host, TCP), host(Host, TCP, fill=1)
    remote = connect(writer, receiver)
    handle = stall(writer, receiver, remote)
    writer.unload(remote)
    assert writer.check(handle) == "nixlNotFoundError"
    until(lambda: receiver.memory[-1] == 1 and receiver.count(1) == SIZE, writer, receiver)
    assert writer.check(handle) == "nixlNotFoundError"


@pytest.mark.parametrize("end", ["kill", "destroy"])
def test_buffered_bytes_land_after_their_writer_has_gone(host, end):
    """Neither a writer's death nor its own revocation settles a grant without a rotation."""
    receiver, writer = host(Host, TCP), host(Child, TCP, fill=1)
    assert writer.post(writer.prepare(connect(writer, receiver))) == PENDING
    getattr(writer, end)()
    assert receiver.count(1) == 0
    until(lambda: receiver.memory[0] == 1, receiver)


def test_destroying_the_receiving_agent_does_not_stop_a_living_writer_on_one_host(host):
    """On this path a frozen writer holds its grants until it resumes or exits."""
    receiver, writer = host(Host, DEFAULTS), host(Child, DEFAULTS, fill=1)
    freeze_mid_copy(writer, receiver, connect(writer, receiver))
    receiver.destroy()
    assert receiver.count(1) < SIZE
    writer.thaw()
    writer.result()
    assert receiver.count(1) == SIZE


def test_a_write_that_fails_on_one_host_may_have_landed(host):
    """An error is no evidence: it leaves a write in doubt, not unsubmitted."""
    receiver, writer = host(Host, DEFAULTS), host(Child, DEFAULTS, fill=1)
    handle = writer.prepare(writer.load(receiver.card()))
    receiver.destroy()
    assert write(writer, handle) == DISCONNECTED
    assert receiver.count(1) == SIZE


@pytest.mark.parametrize("loaded", ["before", "after"])
@pytest.mark.parametrize("process", ["the same", "another"])
def test_an_unused_connection_reaches_a_later_agent_on_the_same_port(
    host, new_port, process, loaded
):
    """A grant needs a probe that landed before its agent retired, and no card is loaded twice."""
    port = new_port()
    receiver, writer = host(Child, TCP, port), host(Host, TCP, fill=1)
    card = receiver.card()
    if loaded == "before":
        remote = writer.load(card)
        linger(writer)  # its greeting goes unread, so the port is free as soon as it closes

    receiver.destroy()
    if process == "the same":
        receiver.open(port)
    else:
        receiver = host(Child, TCP, port)
    assert receiver.card().address == card.address, "the stray write must hit memory meant for it"
    if loaded == "after":
        remote = writer.load(card)

    # Nothing tells the writer that this is not the agent on the card.
    assert write(writer, writer.prepare_probe(remote), receiver) == DONE
    assert receiver.count(0) == SIZE  # which is why a probe has no bytes
    assert write(writer, writer.prepare(remote), receiver) == DONE
    assert receiver.count(1) == SIZE
