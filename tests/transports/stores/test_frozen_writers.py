"""No process waits for another at a directory, wherever that one is frozen or killed."""

import asyncio
import fcntl
import os
import shutil
import signal
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from akv.backends import StoreSpec
from akv.conformance.lending import new_names
from akv_stores import directory
from akv_stores.directory import quota, reservations
from akv_stores.directory.count import SharedCount
from tests.support.forks import forks, preload
from tests.support.servers import PATIENT

preload(__name__)

VALUE = memoryview(bytes(4096))
ROOM = 4  # values
OLD, THEIRS = [f"{n:066x}" for n in range(ROOM)], [f"{n:066x}" for n in range(100, 102)]


def create(path, room=ROOM):
    return directory.create(StoreSpec(path.as_uri(), PATIENT, {"max_bytes": f"{4 * room}Ki"}))


async def fill(store, count):
    await store.write(names := new_names(count), [VALUE] * count)
    return names


def values(path, where="*"):
    """How many there are in `entries`, in `pending`, or in both."""
    return sum(len(file.name) == 66 for file in path.glob(f"akv-store/{where}/**/*"))


def counted(path):
    return SharedCount(f"{path}/akv-store/count").read().used // len(VALUE)


def left_by_an_older_release(path):
    """A full store with only the old `ledger` count, and a killed writer's reservation."""
    (entries := path / "akv-store/entries").mkdir(parents=True)
    for age, name in enumerate(OLD):
        (entries / name).write_bytes(VALUE)
        os.utime(entries / name, (age, age))
    (path / "akv-store/ledger").write_text(f"{ROOM * len(VALUE):020}\n")
    (reservation := path / f"akv-store/pending/{reservations._MARK:0<32}-4096").mkdir(parents=True)
    (reservation / "lock").touch()
    (reservation / "partial").touch()
    return path


async def life(path):
    """Start, count, remove a dead reservation, evict, write, recount, replace and delete."""
    await (store := create(path)).start([])
    await store.write(THEIRS[:1], [VALUE])
    await store.delete(OLD[1:2])
    (path / "akv-store/ledger").write_text("1")
    await store.write(THEIRS[:1], [VALUE])
    await store.close()


def live_until_each_step(pipe):
    """Stop before the given call into the system, which a profiler sees whatever its name.

    A thread sets its scheduler as it starts. That is no step, since timing decides whether the
    store starts a second thread, and the steps must be the same in every life.
    """

    def profile(frame, event, function):
        asks = event == "c_call" and function.__module__ in ("posix", "fcntl")
        if asks and function not in (os.fspath, os.sched_setscheduler):
            if len(calls) == step:
                pipe.send(function.__name__)
                signal.raise_signal(signal.SIGSTOP)
            calls.append(function.__name__)

    threading.setprofile(profile)
    while True:
        (path, step), calls = pipe.recv(), []
        asyncio.run(life(path))
        pipe.send(calls)


@pytest.fixture
def scratch(tmp_path):
    """In memory if possible, as thousands of files come and go."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path
    ) as path:
        yield Path(path)


async def test_others_write_within_the_limit_at_whichever_step_a_writer_stops(scratch):
    ours, theirs = forks().Pipe()
    (child := forks().Process(target=live_until_each_step, args=(theirs,))).start()
    theirs.close()
    try:
        ours.send((left_by_an_older_release(scratch / "never-frozen"), None))
        calls = ours.recv()
        assert {"mkdir", "flock", "listdir", "write", "rename", "unlink", "rmdir"} <= set(calls)
        for step, call in enumerate(calls):
            ours.send((path := left_by_an_older_release(scratch / f"frozen-{step}"), step))
            assert ours.recv() == call, step
            while Path(f"/proc/{child.pid}/stat").read_text().rpartition(") ")[2][0] != "T":  # noqa: ASYNC110, ASYNC240
                await asyncio.sleep(0.0002)
            # A copy has its files and none of its locks, which is what a kill would leave.
            killed = shutil.copytree(path, scratch / f"killed-{step}")

            names = await fill(store := create(path), 2)
            assert await store.has(names) == [True] * 2, (step, call)
            assert await store.has(OLD) == sorted(await store.has(OLD)), "the oldest go first"
            assert values(path) <= ROOM, (step, call)
            os.kill(child.pid, signal.SIGCONT)
            assert isinstance(ours.recv(), list), "its life ends"
            evicted_while_replaced = call == "rename"
            assert values(path) <= min(ROOM, counted(path) + evicted_while_replaced), (step, call)
            assert await store.has(await fill(store, ROOM)) == [True] * ROOM, (step, call)
            assert (values(path), counted(path)) == (ROOM, ROOM), (step, call)
            await store.close()

            names = await fill(store := create(killed), ROOM)
            assert await store.has(names) == [True] * ROOM, (step, call)
            assert (values(killed), counted(killed)) == (ROOM, ROOM), (step, call)
            assert not os.listdir(killed / "akv-store/pending"), (step, call)
            await store.close()
    finally:
        child.kill()
        child.join()


async def test_frozen_writers_take_at_most_half_of_the_room(tmp_path):
    store, frozen = (
        create(tmp_path, 16),
        quota.DirectoryQuota(str(tmp_path), 16 * len(VALUE), [].extend),
    )
    await fill(store, 16)
    with ExitStack() as stack:
        held = [stack.enter_context(frozen.room_for(len(VALUE))) for _ in range(20)]
        assert await store.has(await fill(store, 10)) == [False] * 2 + [True] * 8
        for reservation, name in zip(held, new_names(20), strict=True):
            Path(reservation, name).write_bytes(VALUE)  # noqa: ASYNC240
            frozen.commit(reservation, {name: len(VALUE)})
            assert values(tmp_path, "entries") <= 16
    await store.close()


async def test_a_scan_that_others_overtake_leaves_the_count_right(tmp_path, monkeypatch):
    other, values_in = (
        quota.DirectoryQuota(str(tmp_path), 8 * len(VALUE), [].extend),
        quota.values_in,
    )

    def overtaken(folder):
        monkeypatch.setattr(quota, "values_in", values_in)
        yield from list(values_in(folder))
        other.remove(names[:3])
        with other.room_for(len(VALUE)) as reservation:
            Path(reservation, THEIRS[0]).write_bytes(VALUE)
            other.commit(reservation, {THEIRS[0]: len(VALUE)})

    names = await fill(store := create(tmp_path, 8), 8)
    monkeypatch.setattr(quota, "values_in", overtaken)
    await fill(store, 1)
    assert (values(tmp_path), counted(tmp_path)) == (7, 7)
    await store.close()


async def test_an_older_release_is_not_waited_for_and_each_learns_of_the_others_values(tmp_path):
    path, store = left_by_an_older_release(tmp_path), create(tmp_path, 8)
    with (theirs := path / "akv-store/ledger").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (unlocked := path / f"akv-store/pending/{'1' * 32}-4096").mkdir()
        await fill(store, 1)
    assert list(unlocked.parent.rglob("*")) == [unlocked]
    os.utime(unlocked, (0, 0))
    assert await store.has(OLD) == [True] * ROOM
    assert not theirs.read_text(), "it scans when its count is empty"
    for name in new_names(3):
        (path / "akv-store/entries" / name).write_bytes(VALUE)
    theirs.write_text(f"{8 * len(VALUE):020}\n")
    await fill(store, 2)
    assert (values(path), await store.has(OLD)) == (8, [False, False, True, True])
    assert not unlocked.exists()
    await store.close()
