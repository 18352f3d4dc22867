"""A burst waits its turn, and a moment without a thread, a descriptor or memory fails one call."""

import asyncio
import errno
import itertools
import os
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest

from akv.backends import StoreSpec
from akv.conformance.lending import lend, new_names
from akv_stores.directory import listing
from akv_stores.directory.threads import FileCall
from tests.support import servers
from tests.support.forks import preload, run_forked
from tests.support.servers import HOST, PATIENT
from tests.transports.stores.test_frozen_writers import ROOM, VALUE, counted, create, fill, values

preload(__name__)

redis_server, s3_server = servers.redis_server, servers.s3_server


@pytest.fixture(params=["directory", "redis", "s3"])
def spec(request, tmp_path):
    if request.param == "directory":
        return StoreSpec(tmp_path.as_uri(), PATIENT, {})
    return request.getfixturevalue(f"{request.param}_server").spec()


async def test_a_burst_may_take_longer_than_the_timeout(spec, monkeypatch):
    """The loop's clock moves only with the answers, which come one at a time."""
    loop, answers = asyncio.get_running_loop(), []
    now = loop.time()
    monkeypatch.setattr(asyncio, "Semaphore", lambda _, kind=asyncio.Semaphore: kind(1))
    monkeypatch.setattr(
        FileCall, "run", lambda call, run=FileCall.run: time.sleep(0.002) or run(call)
    )

    async def ask():
        answers.append(await lent.store.has(names))

    async with lend(replace(spec, timeout=10)) as lent:
        await lent.write(names := new_names(1), [b"value"])
        with monkeypatch.context() as patch:
            patch.setattr(loop, "time", lambda: now + len(answers))
            await asyncio.gather(*(ask() for _ in range(30)), return_exceptions=True)
    assert answers == [[True]] * 30


async def test_a_lookup_in_a_directory_releases_the_gil_rarely(tmp_path, monkeypatch):
    names, calls, fts_open = new_names(2000), [], listing._open
    await (store := create(tmp_path)).write(names[700:701], [VALUE])
    monkeypatch.setattr(listing, "_open", lambda *given: calls.append("fts") or fts_open(*given))
    threading.setprofile(lambda _, event, f: event == "c_call" and calls.append(f.__module__))
    try:
        assert await store.has(names) == [name == names[700] for name in names]
    finally:
        threading.setprofile(None)
        await store.close()
    assert 0 < calls.count("fts") + calls.count("posix") < 10


def test_a_scan_agrees_with_stat(tmp_path):
    for size, name in enumerate(new_names(1200)):
        (tmp_path / name).write_bytes(bytes(size % 7))
    stats = {path.name: path.stat() for path in tmp_path.iterdir()}
    expected = [(name, (each.st_size, each.st_mtime_ns)) for name, each in stats.items()]
    assert sorted(listing.values_in(str(tmp_path))) == sorted(expected)


@pytest.mark.parametrize("error", [OSError(errno.EMFILE, "Too many open files"), MemoryError()])
async def test_a_shortage_from_any_step_of_a_write_on_loses_no_room(tmp_path, monkeypatch, error):
    def failing(function):
        def call(*arguments, **options):
            if threading.current_thread().name.startswith("akv-directory") and next(steps) >= step:
                raise error
            return function(*arguments, **options)

        return call

    await fill(store := create(tmp_path), ROOM)
    for step in itertools.count():
        steps = itertools.count()
        with monkeypatch.context() as patch, suppress(OSError):
            for name in "open", "listdir", "scandir", "rename", "lstat", "write":
                patch.setattr(os, name, failing(getattr(os, name)))
            await fill(store, 1)
        if next(steps) <= step:
            break
        assert all(await store.has(await fill(store, ROOM))), step
        assert (values(tmp_path), counted(tmp_path)) == (ROOM, ROOM), step
        assert not os.listdir(tmp_path / "akv-store/pending"), step
    await store.close()
    assert step > 10


def write_with_no_descriptor_and_again(spec):
    async def write():
        async with lend(spec) as lent:
            usual = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
            writes = (fill(lent.store, 1) for _ in range(2))  # Redis has one connection already
            ends = await asyncio.gather(*writes, return_exceptions=True)
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
            assert ends[1].errno == errno.EMFILE, ends
            assert await lent.has(await fill(lent.store, 1)) == [True]

    asyncio.run(write())


def test_a_first_call_that_finds_no_descriptor_is_the_only_one_to_fail(spec):
    done = run_forked(write_with_no_descriptor_and_again, spec)
    assert done.returncode == 0, done.stderr


def no_thread(self):
    raise RuntimeError("can't start new thread")


async def test_a_directory_makes_do_with_the_threads_that_it_has(tmp_path, monkeypatch):
    async with lend(StoreSpec(tmp_path.as_uri(), PATIENT, {})) as lent:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", no_thread)
            written = await asyncio.gather(*(fill(lent.store, 1) for _ in range(4)))
            with pytest.raises(OSError, match="can't start new thread"):
                await lent.has(written[0])
        assert await lent.has([name for (name,) in written]) == [True] * 4


async def test_redis_outlives_a_moment_with_no_thread_to_resolve_its_name(
    redis_server, monkeypatch
):
    spec = redis_server.spec()
    async with lend(replace(spec, url=spec.url.replace(HOST, "localhost"))) as lent:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", no_thread)
            calls = (lent.store.has(new_names(1)) for _ in range(2))  # one has a connection
            first, second = await asyncio.gather(*calls, return_exceptions=True)
        assert (first, second.errno) == ([False], errno.EAGAIN)
        assert await asyncio.gather(*(lent.has(new_names(1)) for _ in range(2))) == [[False]] * 2


async def test_a_moment_without_memory_fails_one_write(spec):
    class TooLarge:
        def __len__(self):
            raise MemoryError

        __bytes__ = __len__

    async with lend(spec) as lent:
        with pytest.raises(OSError, match=f"Errno {errno.ENOMEM}"):
            await lent.store.write(names := new_names(1), [TooLarge()])
        await lent.write(names, [b"value"])
        assert await lent.holds(names, [b"value"])


@asynccontextmanager
async def on_ipv6(port):
    """Relay a port of ::1 to `port`, and yield its number."""

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def serve(reader, writer):
        tasks.append(asyncio.current_task())
        answers, server = await asyncio.open_connection(HOST, port)
        await asyncio.gather(pump(reader, server), pump(answers, writer))

    tasks = []
    try:
        relay = await asyncio.start_server(serve, "::1", 0)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    async with relay:
        yield relay.sockets[0].getsockname()[1]
        await asyncio.wait(tasks, timeout=PATIENT)


async def round_trip(spec):
    async with lend(spec) as lent:
        await lent.write(names := new_names(1), [b"value"])
        return await lent.holds(names, [b"value"])


async def test_redis_is_reached_over_ipv6_and_by_names_of_either_family(redis_server, monkeypatch):
    known, resolve = {"six": ["::1"], "both": [HOST, "::1"]}, socket.getaddrinfo

    def getaddrinfo(host, *rest, **options):
        return [each for ip in known.get(host, [host]) for each in resolve(ip, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    async with on_ipv6(redis_server.port) as port:
        for host in "[::1]", "[0:0:0:0:0:0:0:1]", "six", "both":
            assert await round_trip(StoreSpec(f"redis://{host}:{port}", PATIENT, {})), host


async def test_s3_is_reached_over_ipv6(s3_server):
    assert await round_trip(s3_server.spec(endpoint=f"http://[::FFFF:{HOST}]:{s3_server.port}"))
    async with on_ipv6(s3_server.port) as port:
        assert await round_trip(s3_server.spec(endpoint=f"http://[::1]:{port}"))
