"""What akv's safety assumes of NIXL and UCX. An upgrade that fails one of these needs a review.

The writer's memory holds ones and the receiver's zeros, so counting ones counts what has landed.
"""

from contextlib import ExitStack
from importlib.metadata import version

import pytest

import akv
from akv_nixl.library import bindings
from tests.support.bare_nixl import (
    DEFAULTS,
    DONE,
    PENDING,
    SIZE,
    TCP,
    AkvInlet,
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
from tests.support.caches import SCOPE, Kv
from tests.support.ports import reset_on_close

DISCONNECTED = "nixlRemoteDisconnectError"
# NIXL 1.4 forgets a peer at its first disconnection, so later calls do not find it.
STILL_DISCONNECTED = "nixlNotFoundError" if version("nixl").startswith("1.4.") else DISCONNECTED

any_writer = pytest.mark.parametrize("config", [TCP, DEFAULTS], ids=["tcp", "default writer"])


@pytest.fixture
def network():
    """The configuration for the tests that `tests/rdma` repeats over verbs."""
    return TCP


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


def test_done_means_that_every_byte_is_visible(host, network):
    """A writer reports a grant done on this status alone, and the receiver then uses the pages."""
    receiver, writer = host(Host, network), host(Child, network)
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


def test_a_probe_of_no_bytes_still_needs_an_answer(host, network):
    """Otherwise it would not show that the connection leads to the agent on the card."""
    receiver, writer = host(Host, network), host(Child, network)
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
def test_destroying_akvs_agent_stops_a_writer_on_this_host_that_is_frozen_halfway(
    host, new_port, config
):
    """Rotation frees quarantined pages, even where the writer would have chosen cma."""
    receiver, writer = host(AkvInlet, DEFAULTS), host(Child, config, fill=1)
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

    def write_anew(size):
        try:
            return write(writer, writer.prepare(remote, size), receiver)
        except bindings().nixlNotFoundError as error:
            return type(error).__name__

    reset_on_close({receiver.port})
    receiver.destroy()
    receiver.fill(0)
    receiver.open(receiver.port)
    assert write(writer, early[0], receiver) == DISCONNECTED
    for handle in early[1:]:
        assert write(writer, handle, receiver) == STILL_DISCONNECTED
    for _ in range(3):
        linger(writer, receiver)
        for size in [64, SIZE] * 10:
            assert write_anew(size) == STILL_DISCONNECTED
    assert receiver.count(0) == SIZE

    assert write(writer, writer.prepare(connect(writer, receiver), 64), receiver) == DONE
    assert write_anew(SIZE) == STILL_DISCONNECTED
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


@pytest.mark.parametrize("role", ["writer", "receiver"])
def test_an_agent_is_destroyed_with_its_last_reference(host, new_port, role):
    """Dropping the reference is akv's only way to destroy an agent, and so to revoke anything."""
    peer = host(Child, TCP)
    port = new_port()
    before = sockets()
    here = host(Host, TCP, port)
    writer, receiver = (here, peer) if role == "writer" else (peer, here)
    writer.post(writer.prepare(connect(writer, receiver)))  # a handle must not keep it alive
    reference = here.reference()
    last = reference()

    here.destroy()
    assert sockets() - before
    del last
    assert reference() is None
    assert not sockets() - before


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
    assert {finish(writer, handle) for handle in handles} == {DISCONNECTED, STILL_DISCONNECTED}
    other = connect(writer, successor)
    for _ in range(100):  # writes that succeed reuse whatever the failed ones gave back
        handle = writer.prepare(other, 64)
        assert write(writer, handle, successor) == DONE
        writer.release(handle)
        assert {writer.check(handle) for handle in handles} == {DISCONNECTED, STILL_DISCONNECTED}


@pytest.mark.parametrize("used", [False, True], ids=["at first contact", "later"])
def test_a_frozen_receiver_holds_up_no_call_and_no_other_peer(host, used):
    """One thread serves every peer, so a call that waited for one would stop them all."""
    frozen, healthy = host(Child, TCP), host(Host, TCP)
    writer = host(Child, TCP, fill=1)  # so that a call that hangs fails the test in time
    card = frozen.card()
    remote = connect(writer, frozen) if used else None
    frozen.freeze()

    remote = remote or writer.load(card)
    handle = writer.prepare(remote)
    assert writer.post(handle) == PENDING
    assert write(writer, writer.prepare(connect(writer, healthy)), healthy) == DONE
    assert healthy.count(1) == SIZE
    assert writer.check(handle) == PENDING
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
    ("kind", "ours", "theirs", "environment", "unaided"),
    [
        pytest.param(Host, DEFAULTS, DEFAULTS, {}, SIZE, id="UCX's defaults"),
        pytest.param(AkvInlet, DEFAULTS, DEFAULTS, {}, 0, id="akv's defaults"),
        pytest.param(AkvInlet, "TLS=all", DEFAULTS, {}, 0, id="akv with every transport"),
        pytest.param(
            AkvInlet, DEFAULTS, DEFAULTS, {"UCX_TLS": "cma,tcp,cuda"}, 0, id="cma by name"
        ),
        pytest.param(Host, DEFAULTS, TCP, {}, 0, id="only the writer"),
        pytest.param(Host, "SHM_DEVICES=^memory", DEFAULTS, {}, 0, id="the agent of CUDA IPC"),
        pytest.param(Host, TCP, DEFAULTS, {"UCX_SHM_DEVICES": "all"}, SIZE, id="overridden"),
    ],
)
def test_only_the_choice_of_devices_keeps_a_writer_off_cma(
    host, monkeypatch, kind, ours, theirs, environment, unaided
):
    """Bytes that land while the receiver makes no call have come by cma."""
    writer = host(Child, theirs, fill=1)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    receiver = host(kind, ours)
    handle = writer.prepare(connect(writer, receiver))
    state = writer.post(handle)
    linger(writer)
    assert receiver.count(1) == unaided
    assert finish(writer, handle, receiver, state=state) == DONE
    assert receiver.count(1) == SIZE


@pytest.mark.parametrize("where", ["environment", "options"])
def test_a_setting_that_would_bring_cma_back_is_refused(monkeypatch, where):
    options = {"engine_config": "TLS=all, SHM_DEVICES=all"} if where == "options" else {}
    if where == "environment":
        monkeypatch.setenv("UCX_SHM_DEVICES", "all")
    with pytest.raises(akv.ConfigError, match="SHM_DEVICES"):
        akv.Runtime(Kv().cache, SCOPE, transport_options=options)


# What does not stop a write


def test_releasing_a_pending_handle_does_not_stop_its_write(host):
    """akv keeps every handle until it has proof, and never takes a release for a cancellation."""
    receiver, writer = host(Host, TCP), host(Host, TCP, fill=1)
    writer.release(stall(writer, receiver, connect(writer, receiver)))
    until(lambda: receiver.memory[-1] == 1 and receiver.count(1) == SIZE, writer, receiver)


@pytest.mark.parametrize("action", ["deregisters", "removes the writer"])
def test_a_receiver_that_deregisters_or_removes_the_writer_does_not_stop_it(host, action):
    """Neither call settles a grant: memory in doubt stays held and registered."""
    receiver, writer = host(Host, TCP), host(Child, TCP, fill=1)
    known_as = receiver.load(writer.card())
    remote = connect(writer, receiver)
    handle = stall(writer, receiver, remote)

    if action == "deregisters":
        receiver.deregister()
    else:
        receiver.unload(known_as)
    assert receiver.count(1) < SIZE
    assert finish(writer, handle, receiver) == DONE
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


# A writer that stores to the receiver's memory itself. These use cma, which akv never does. They
# show why, and they are all that a host can show of a path that is revoked `WITH_WRITER`.


def test_destroying_the_receiving_agent_does_not_stop_a_living_writer_on_one_host(host):
    """So no such path is given the engine's pages."""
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
