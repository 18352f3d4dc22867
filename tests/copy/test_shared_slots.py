"""The memory of shared slots. The secrets that guard it are in test_data_sockets.py."""

import fcntl
import os
import socket
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

import akv
from akv.copy.host import host_bytes
from akv.copy.shared_slots import SharedInlet, SharedOutlet
from akv.copy.sockets import FramedSocket
from tests.support.caches import SCOPE, Kv
from tests.support.forks import run_forked
from tests.support.remote import SHAPE, remote
from tests.support.workers import Worker, until

SIZE = 1 << 20


def pair(stack):
    return [stack.enter_context(each) for each in socket.socketpair()]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def connected(stack):
    """Return an inlet, and an outlet that has mapped its slots."""
    ours, theirs = map(FramedSocket, pair(stack))
    inlet, outlet = (stack.enter_context(closing(x)) for x in (SharedInlet(SIZE), SharedOutlet()))
    writer = outlet.connect(ours, inlet.metadata)
    writer.write([], [], b"probe")
    assert writer.poll() == 0
    inlet.accept(theirs)
    assert writer.poll() == 1
    return inlet, outlet


def mappings(pid="self"):
    """The resident bytes of each mapping of shared slots."""
    found, inside = [], False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        inside |= "memfd:akv-slots" in line
        if inside and line.startswith("Rss:"):
            found.append(int(line.split()[1]) << 10)
            inside = False
    return found


def descriptors():
    found = []
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found += [int(path.name)] * ("memfd:akv-slots" in os.readlink(path))
    return found


def test_a_writer_can_neither_resize_the_slots_nor_stop_them_being_punched_out(stack):
    ours, theirs = pair(stack)
    stack.enter_context(closing(SharedInlet(SIZE))).accept(FramedSocket(theirs))
    [descriptor] = socket.recv_fds(ours, 1, 1)[1]
    stack.callback(os.close, descriptor)
    for size in 0, SIZE - 1, SIZE + 1:
        with pytest.raises(PermissionError):
            os.ftruncate(descriptor, size)
    with pytest.raises(PermissionError):
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)


@pytest.mark.parametrize(("seals", "size"), [(0, SIZE), (fcntl.F_SEAL_SHRINK, SIZE - 4096)])
@pytest.mark.usefixtures("no_collections")
def test_a_writer_maps_no_memory_that_could_end_under_it(stack, seals, size):
    stack.callback(os.close, descriptor := os.memfd_create("other", os.MFD_ALLOW_SEALING))
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    ours, theirs = pair(stack)
    socket.send_fds(theirs, [b"\0"], [descriptor])
    metadata = stack.enter_context(closing(SharedInlet(SIZE))).metadata
    writer, before = SharedOutlet().connect(FramedSocket(ours), metadata), os.listdir("/dev/fd")
    with pytest.raises(ValueError, match="sealed memory"):
        writer.poll()
    assert (writer.address, os.listdir("/dev/fd")) == (0, before)


@pytest.mark.usefixtures("no_collections")
def test_closing_punches_the_pages_out_and_a_late_write_reaches_no_later_slots(stack):
    before = mappings()
    inlet, outlet = connected(stack)
    (late := host_bytes(outlet.address, SIZE)).fill(1)
    assert host_bytes(inlet.address, SIZE).all()
    inlet.close()
    assert sorted(mappings()) == sorted([*before, 0])
    later, _ = connected(stack)
    assert not late.any()
    late.fill(2)
    assert not host_bytes(later.address, SIZE).any()


def fork_beside_slots():
    with ExitStack() as stack:
        connected(stack)
        assert len(mappings()) == 2
        assert not any(map(os.get_inheritable, descriptors()))
        if not (child := os.fork()):
            os._exit(len(mappings()))
        assert os.waitpid(child, 0)[1] == 0
    assert mappings() == descriptors() == []


def test_a_forked_child_has_no_mapping():
    result = run_forked(fork_beside_slots)  # where no other thread runs
    assert result.returncode == 0, result.stderr


@pytest.mark.host_only
async def test_a_frozen_writer_keeps_no_memory_of_a_receiver_that_has_closed():
    kv, settings = Kv(**SHAPE), akv.Settings(drain_timeout=0, fence_timeout=0.05)
    async with remote("local") as child:
        async with akv.Runtime(kv.cache, SCOPE, settings=settings) as runtime:
            await child.stall_a_write(decode := Worker(kv, runtime))
            decode.assert_uses("local")
            assert sum(mappings(child.pid)) >= kv.bytes_of(100)
        assert (mappings(child.pid), decode.leased) == ([0], 0)
        child.thaw()
        await child.call("outcome")
        await until(lambda: not mappings(child.pid))
    assert kv.written() == 0
