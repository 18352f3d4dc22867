"""The directory store's limit, and what it does when its file system or a writer fails."""

import asyncio
import errno
import os
import shutil
import signal
import stat
import subprocess
import threading
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from akv.backends import StoreSpec
from akv.conformance.lending import lend, new_names
from akv_stores.directory import quota
from tests.support.forks import forks, preload
from tests.support.servers import PATIENT

preload(__name__)

PAGE = bytes(8192)


def store(path, pages=1000, timeout=PATIENT):
    return lend(StoreSpec(f"{path.as_uri()}?max_bytes={8 * pages}KiB", timeout, {}))


def size_of(path):
    total = 0
    for folder, _, files in os.walk(path):
        for name in files:
            with suppress(FileNotFoundError):
                total += os.lstat(f"{folder}/{name}").st_size if name != "ledger" else 0
    return total


def debris(path):
    return list((path / "akv-store" / "pending").iterdir())


async def fill(lent, count):
    await lent.write(names := new_names(count), [PAGE] * count)
    return names


@pytest.fixture
def spawn():
    children = []

    def spawn(target, *arguments):
        children.append(child := forks().Process(target=target, args=arguments))
        child.start()
        return child

    yield spawn
    for child in children:
        child.kill()
        child.join()


async def test_the_least_recently_used_go_first_and_asking_is_no_use(tmp_path):
    async with store(tmp_path, 200) as lent, store(tmp_path, 200) as other:
        names = (await fill(lent, 201))[1:]  # so it has chosen its next victims already
        await other.store.touch(names[::-1])
        await other.has(names[100:])
        await other.read(names[100:], len(PAGE))
        for left in 199, 150, 3:
            await fill(lent, sum(await lent.has(names)) - left)
            assert await lent.has(names) == [True] * left + [False] * (200 - left)


async def test_replaced_and_deleted_values_give_their_room_back(tmp_path):
    async with store(tmp_path, 40) as lent:
        names = await fill(lent, 30)
        for _ in range(20):
            await lent.write(names[-2:], [PAGE, PAGE])
        await lent.store.delete(names[-10:])
        names = names[:-10] + await fill(lent, 20)
        assert all(await lent.has(names))


async def test_a_full_store_scans_once_for_many_writes(tmp_path, monkeypatch):
    scans, values_in = [], quota.values_in
    monkeypatch.setattr(quota, "values_in", lambda path: scans.append(path) or values_in(path))
    async with store(tmp_path, 100) as lent:
        for _ in range(300):
            await fill(lent, 1)
    assert 1 <= len(scans) <= 3
    assert size_of(tmp_path) == 100 * len(PAGE)


async def test_writes_beyond_the_limit_take_turns_and_one_value_beyond_it_fails(tmp_path):
    async with store(tmp_path, 1) as lent:
        written = await asyncio.gather(*(fill(lent, 5) for _ in range(4)))
        with pytest.raises(OSError, match="exceeds max_bytes=8192"):
            await lent.write(new_names(1), [PAGE + b"!"])
        assert sum(await lent.has([names[-1] for names in written])) == 1


def write_for_ever(path, ready):
    async def write():
        async with store(path, 64) as lent:
            await fill(lent, 64)
            ready.send(True)
            while True:
                await asyncio.gather(fill(lent, 4), fill(lent, 3))

    asyncio.run(write())


async def test_the_limit_holds_while_processes_write_and_are_killed(tmp_path, spawn):
    ours, theirs = forks().Pipe()
    children = [spawn(write_for_ever, tmp_path, theirs) for _ in range(3)]
    for _ in children:
        assert ours.poll(PATIENT)
        ours.recv()
    while children:
        for _ in range(15):
            await asyncio.sleep(0.005)
            async with frozen(children):  # so that no file is counted in two places
                assert 0 < size_of(tmp_path) <= 64 * len(PAGE)
        child = children.pop()
        assert child.is_alive()
        child.kill()
        child.join()
    async with store(tmp_path, 64) as lent:
        await fill(lent, 1)
        assert not debris(tmp_path)
        assert all(await lent.has(await fill(lent, 64)))
    assert size_of(tmp_path) == 64 * len(PAGE)


def stop_at_the_second(function, path, names):
    async def write():
        async with store(path, 64) as lent:
            await lent.write(names, [PAGE] * len(names))

    def stopping(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGSTOP)
        return original(*arguments, **options)

    calls, original = [], getattr(os, function)
    setattr(os, function, stopping)
    asyncio.run(write())


async def stopped(child):
    def states():
        for thread in Path(f"/proc/{child.pid}/task").iterdir():
            yield (thread / "stat").read_text().rpartition(") ")[2][0]

    async with asyncio.timeout(PATIENT):
        while set(states()) != {"T"}:  # noqa: ASYNC110
            await asyncio.sleep(0.001)


@asynccontextmanager
async def frozen(children):
    for child in children:
        os.kill(child.pid, signal.SIGSTOP)
        await stopped(child)
    yield
    for child in children:
        os.kill(child.pid, signal.SIGCONT)


async def test_a_writers_room_is_kept_while_it_lives_and_no_longer(tmp_path, spawn):
    await stopped(child := spawn(stop_at_the_second, "utime", tmp_path, names := new_names(4)))
    async with store(tmp_path, 64) as lent:
        assert sum(await lent.has(await fill(lent, 64))) == 60
        assert debris(tmp_path)
        child.kill()
        child.join()
        assert not any(await lent.has(names))
        assert all(await lent.has(await fill(lent, 64)))
    assert not debris(tmp_path)


async def test_files_of_others_are_left_alone_and_ours_are_private(tmp_path):
    path, [name] = tmp_path / "é ?#%20+", new_names(1)
    async with store(path, 4) as lent:
        await fill(lent, 1)
        assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")} == {0o700, 0o600}
        others = [
            path / name,
            *(path / "akv-store" / each / "x" for each in ("entries", "pending")),
        ]
        for each in others:
            each.write_bytes(PAGE * 10)
        assert all(await lent.has(await fill(lent, 4)))
        await fill(lent, 20)
        await lent.store.delete([name])
    assert [each.read_bytes() for each in others] == [PAGE * 10] * 3


async def test_what_is_not_a_plain_file_is_no_value(tmp_path):
    async with store(tmp_path) as lent:
        names, entries = await fill(lent, 1) + new_names(3), tmp_path / "akv-store" / "entries"
        os.mkfifo(entries / names[1])
        (entries / names[2]).mkdir()
        (entries / names[3]).symlink_to(entries / names[0])
        assert await lent.holds(names, [PAGE, None, None, None])


async def test_a_cached_read_takes_only_a_plain_file_of_the_right_size(tmp_path):
    async with store(tmp_path) as lent:
        if not lent.store.reads_cached:
            pytest.skip("this kernel or file system cannot read without waiting")
        names, entries = new_names(5), tmp_path / "akv-store" / "entries"
        await lent.write(names[:1], [value := os.urandom(5000)])
        os.mkfifo(entries / names[1])
        (entries / names[2]).mkdir()
        (entries / names[3]).symlink_to(entries / names[0])
        room, read = memoryview(bytearray(5001)), lent.store.read_cached
        assert not any(read(name, room[:5000]) for name in names[1:])
        assert (read(names[0], room[:4999]), room[4999:]) == (False, bytes(2))
        assert not read(names[0], room)
        assert (read(names[0], room[:5000]), room) == (True, value + b"\0")


@pytest.mark.parametrize("lost", ["", "akv-store/entries", "akv-store/pending", "akv-store/count"])
async def test_a_store_recovers_from_being_cleared(tmp_path, lost):
    async with store(path := tmp_path / "store", 8) as lent:
        names = await fill(lent, 8)
        shutil.rmtree(path / lost)
        await lent.store.touch(names)
        assert await lent.has(names) == [lost.endswith(("pending", "count"))] * 8
        assert all(await lent.has(await fill(lent, 8)))
    assert size_of(path) == 8 * len(PAGE)


@pytest.mark.parametrize("name", ["nonsense", f"{'0' * 16}-0-0", f"{'0' * 16}-{10**15}-0"])
async def test_a_wrong_count_is_made_again(tmp_path, name):
    async with store(tmp_path, 8) as lent:
        await fill(lent, 8)
    (count,) = (tmp_path / "akv-store" / "count").iterdir()
    count.rename(count.with_name(name))
    async with store(tmp_path, 8) as lent:
        assert all(await lent.has((await fill(lent, 16))[8:]))
    assert size_of(tmp_path) == 8 * len(PAGE)


@pytest.mark.parametrize("place", ["file", "file/below"])
async def test_start_refuses_a_path_that_cannot_be_a_directory(tmp_path, place):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Not a directory"):
        async with store(tmp_path / place):
            pass


@pytest.mark.parametrize("function", ["fstat", "readv"])
async def test_a_hung_read_ends_only_when_its_buffer_is_safe(tmp_path, monkeypatch, function):
    entered, resume, original = threading.Event(), threading.Event(), getattr(os, function)
    threads = []

    def hanging(*arguments):
        if threading.current_thread().name.startswith("akv-directory-read"):
            threads.append(threading.current_thread())
            entered.set()
            resume.wait()
        return original(*arguments)

    async with store(tmp_path) as lent:
        names = await fill(lent, 1)
    monkeypatch.setattr(os, function, hanging)
    async with store(tmp_path, timeout=0.1) as lent:
        while not entered.is_set():  # on a busy machine, the time may be up before it gets there
            read = asyncio.create_task(lent.read(names, len(PAGE)))
            await asyncio.wait([read], timeout=0.2 if function == "readv" else None)
        assert read.done() == (function == "fstat")
        resume.set()
        with pytest.raises(TimeoutError):
            await read
    await asyncio.to_thread(threads[0].join)
    assert threads[0].daemon
    assert lent.is_untouched()


class Disk:
    """A file system of 1 MiB, mounted in a namespace of its own and reached through /proc."""

    def __init__(self, shell, mountpoint):
        self._shell, self.path = shell, Path(f"/proc/{shell.pid}/root{mountpoint}")

    def mount(self, options):
        with suppress(BrokenPipeError):
            self._shell.stdin.write(f"{options}\n".encode())
        return self._shell.stdout.readline() == b"done\n"

    def fill(self):
        with pytest.raises(OSError, match="No space"):
            (self.path / "ballast").write_bytes(bytes(2 << 20))


@pytest.fixture
def disk(tmp_path):
    script = (
        'while read -r options; do mount -t tmpfs -o "$options" tmpfs "$0" || exit; echo done; done'
    )
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as shell:
        if not (disk := Disk(shell, tmp_path)).mount("size=1m"):
            pytest.skip(f"this machine does not allow mount namespaces: {shell.stderr.read()}")
        yield disk


async def test_a_full_disk_evicts(disk):
    async with store(disk.path) as lent:
        rounds = [await fill(lent, 10) for _ in range(40)]
        assert not any(await lent.has(rounds[0]))
        assert await lent.holds(rounds[-2] + rounds[-1], [PAGE] * 20)
    assert not debris(disk.path)


async def test_a_disk_that_others_have_filled_fails_cleanly_until_there_is_room(disk):
    disk.fill()
    async with store(disk.path) as lent:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            await lent.write(names := new_names(2), [PAGE] * 2)
        assert await lent.has(names) == [False, False]
        assert not debris(disk.path)
        (disk.path / "ballast").unlink()
        assert await lent.holds(await fill(lent, 2), [PAGE] * 2)


async def test_a_read_only_directory_serves_reads(disk):
    async with store(disk.path) as lent:
        names = await fill(lent, 2)
    (disk.path / "empty").mkdir()
    assert disk.mount("remount,ro")
    for path, value in (disk.path, PAGE), (disk.path / "empty", None):
        async with store(path) as lent:
            await lent.store.touch(names)
            with pytest.raises(OSError, match="Read-only"):
                await fill(lent, 1)
            assert await lent.holds(names, [value] * 2)
