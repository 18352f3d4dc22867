"""What the Redis store does beyond the contract, against a real server."""

import asyncio
import os
import re
import socket
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from urllib.parse import quote

import pytest
import redis

from akv.backends import StoreSpec
from akv.conformance.leaks import held
from akv.conformance.lending import LARGE, lend, new_names
from akv_stores.redis.connection import RedisConnection
from tests.support.redis_groups import certify
from tests.support.servers import HOST, PATIENT, Redis, Valkey
from tests.support.stores import listed
from tests.support.workers import until


@pytest.fixture
def server():
    with Redis() as server:
        yield server


@pytest.fixture
def client(server):
    with redis.Redis(HOST, server.port) as client:
        yield client


async def test_keys_lie_in_their_namespace_and_database(server):
    url = f"valkey://{HOST}:{server.port}/3?namespace={quote('é {*} ')}+"
    async with lend(StoreSpec(url, PATIENT, {})) as lent:
        await lent.write(names := new_names(1), [b"value"])
    with redis.Redis(HOST, server.port, db=3) as client:
        assert client.keys() == [f"é {{*}} +:{names[0]}".encode()]
        assert client.ttl(client.keys()[0]) == -1


async def test_write_and_touch_set_the_ttl_and_nothing_else_does(server, client):
    async with lend(server.spec(namespace="n", ttl="1000000")) as lent:
        await lent.write(names := new_names(2), [b"one", b"two"])
        for name in names:
            assert 500_000 < client.ttl(f"n:{name}") <= 1_000_000
            client.expire(f"n:{name}", 500_000)
        assert await lent.has(names) == [True, True]
        assert await lent.holds(names, [b"one", b"two"])
        await lent.store.touch(names[:1])
        assert [client.ttl(f"n:{name}") > 500_000 for name in names] == [True, False]


@pytest.mark.parametrize("options", [{}, {"ttl": "1000000"}])
async def test_touch_counts_as_a_use_and_has_does_not(server, client, options):
    names = new_names(2)
    client.set("sample", b"value")
    for name in names:
        client.restore(f"n:{name}", 0, client.dump("sample"), idletime=10_000)
    async with lend(server.spec(namespace="n", **options)) as lent:
        assert await lent.has(names) == [True, True]
        await lent.store.touch(names[:1])
    assert [client.object("idletime", f"n:{name}") > 5000 for name in names] == [False, True]


async def test_a_key_of_another_type_is_a_miss(server, client):
    names = new_names(2)
    client.rpush(f"n:{names[0]}", b"item")
    async with lend(server.spec(namespace="n")) as lent:
        await lent.write(names[1:], [b"value"])
        assert await lent.has(names) == [False, True]
        assert await lent.holds(names, [None, b"value"])


async def test_an_oversized_value_is_not_read_whole(server, client):
    names = new_names(1)
    client.setrange(f"n:{names[0]}", 8 * LARGE, b"!")
    async with lend(server.spec(namespace="n")) as lent:
        assert await lent.read(names, 1000) == [(1001, bytes(1000))]
    assert client.info("stats")["total_net_output_bytes"] < LARGE


async def test_a_lookup_is_sent_whole_before_any_answer_is_awaited(server, client):
    async with lend(server.spec()) as lent:
        names = new_names(16_000)
        await lent.write(names[-1:], [b"value"])
        [[connection]] = lent.store._pool._idle.values()
        connection.transport.pause_reading()
        client.config_resetstat()
        lookup = asyncio.create_task(lent.has(names))
        await until(
            lambda: client.info("commandstats").get("cmdstat_type", {}).get("calls") == 16_000
        )
        connection.transport.resume_reading()
        assert await lookup == [False] * 15_999 + [True]


async def test_replies_that_a_stall_has_held_back_are_too_few_to_stall_the_loop(server, client):
    def executed():
        return client.info("commandstats").get("cmdstat_getrange", {}).get("calls", 0)

    async with lend(server.spec()) as lent:
        names = new_names(5000)
        await lent.write(names[:1], [b"x"])
        [[connection]] = lent.store._pool._idle.values()
        connection.transport.pause_reading()
        client.config_resetstat()
        read = asyncio.create_task(lent.read(names, 1))
        await until(lambda: executed() > 1024)
        await asyncio.sleep(0.1)
        assert executed() < 1500
        connection.transport.resume_reading()
        await read
        assert executed() == len(names)


async def test_a_full_server_fails_writes_and_serves_the_rest(server, client):
    async with lend(server.spec()) as lent:
        await lent.write(names := new_names(1), [b"value"])
        client.config_set("maxmemory", 1)
        with pytest.raises(OSError, match="maxmemory"):
            await lent.write(new_names(3), [b"more"] * 3)
        await lent.store.touch(names)
        assert await lent.has(names) == [True]
        assert await lent.holds(names, [b"value"])


async def test_a_store_outlives_its_server(server):
    server.kill()
    async with lend(server.spec()) as lent:
        with pytest.raises(OSError, match="ConnectionError"):
            await lent.has(names := new_names(1))
        for _ in range(2):  # the second time, the store holds a dead connection
            server.restart()
            assert await lent.has(names) == [False]
            await lent.write(names, [b"value"])
        server.kill()
        with pytest.raises(OSError, match="ConnectionError"):
            await lent.read(names, 10)


async def test_a_frozen_server_times_out_and_its_late_answers_go_nowhere(server, monkeypatch):
    before, names = held(), new_names(2)
    async with lend(server.spec()) as lent:
        await lent.write(names, [b"one", b"two"])
        await asyncio.gather(*(lent.has(names) for _ in range(4)))
        with server.frozen(), monkeypatch.context() as patch:
            for kind in "_lookups", "_reads", "_writes", "_upkeep":
                patch.setattr(getattr(lent.store, kind), "_timeout", 0.2)
            failures = await asyncio.gather(
                lent.write(new_names(7), [os.urandom(LARGE)] * 7),  # more than a socket takes
                lent.read(names[:1], 10),
                lent.has(names),
                lent.store.touch(names),
                lent.store.delete(new_names(1)),
                return_exceptions=True,
            )
            assert [type(failure) for failure in failures] == [TimeoutError] * 5
            await asyncio.sleep(0.01)  # a transport closes in the loop's next turn
            assert not [each for each in held() - before if "socket" in each]
        assert await lent.holds(names[1:], [b"two"])
        assert lent.is_untouched()


async def test_has_and_read_do_not_wait_for_writes(server, monkeypatch):
    resume, exchange = asyncio.Event(), RedisConnection.exchange

    async def slow_to_set(connection, commands, *buffers):
        commands = list(commands)
        if any(b"\nSET\r" in command for command in commands):
            await resume.wait()
        return await exchange(connection, commands, *buffers)

    async with lend(server.spec()) as lent:
        monkeypatch.setattr(RedisConnection, "exchange", slow_to_set)
        writes = [asyncio.create_task(lent.write(new_names(1), [b"value"])) for _ in range(32)]
        await asyncio.sleep(0)
        assert await lent.has(new_names(1)) == [False]
        assert await lent.read(new_names(1), 10) == [None]
        assert not any(write.done() for write in writes)
        resume.set()
        await asyncio.gather(*writes)


async def test_start_refuses_a_wrong_login_or_database(server, client):
    client.config_set("requirepass", password := "p@ss/w+rd%")
    place = f"{HOST}:{server.port}"
    right = StoreSpec(f"redis://:{quote(password, safe='')}@{place}", PATIENT, {})
    for spec in right, replace(right, url=f"redis://{place}", options={"password": password}):
        async with lend(spec) as lent:
            assert await lent.has(new_names(1)) == [False]
    for url in f"redis://{place}", f"redis://:hunter2@{place}", f"{right.url}/99":
        with pytest.raises(ValueError, match="the server refuses") as caught:
            async with lend(replace(right, url=url)):
                pass
        assert "hunter2" not in str(caught.value)


@asynccontextmanager
async def scripted(answer, timeout=PATIENT, login=""):
    """Yield a store whose server calls `answer(request, writer)` for all but lookups.

    Like twemproxy, the server hangs up on the commands that ask what it is.
    """

    async def serve(reader, writer):
        tasks.append(asyncio.current_task())
        with closing(writer), suppress(ConnectionError):
            while request := await reader.read(1 << 16):
                if re.search(rb"CLUSTER|INFO|CONFIG", request):
                    break
                if lookups := request.count(b"\nTYPE\r"):
                    writer.write(b"+none\r\n" * lookups)
                else:
                    await answer(request, writer)

    tasks = []
    async with await asyncio.start_server(serve, HOST, 0) as listener:
        url = f"redis://{login}{HOST}:{listener.sockets[0].getsockname()[1]}"
        async with lend(StoreSpec(url, timeout, {})) as lent:
            yield lent
        await asyncio.gather(*tasks)


async def test_replies_may_arrive_a_byte_at_a_time():
    async def trickle(_, writer):
        for byte in b"$3\r\na\r\n\r\n-WRONGTYPE no\r\n$5\r\nvalue\r\n":
            writer.write(bytes([byte]))
            await asyncio.sleep(0.001)

    async with scripted(trickle) as lent:
        assert await lent.read(new_names(3), 4) == [(3, b"a\r\n"), None, (5, b"valu")]


@pytest.mark.parametrize(
    "reply",
    [b"HTTP/1.1 400\r\n", b"+OK\r\n", b"$x\r\n", b"$6\r\n", b"$1\r\na\r\n+OK\r\n", bytes(LARGE)],
    ids=["not-redis", "no-value", "no-size", "too-long", "one-too-many", "endless"],
)
async def test_a_wrong_reply_is_an_os_error(reply):
    async def answer(_, writer):
        writer.write(reply)

    async with scripted(answer) as lent:
        with pytest.raises(OSError, match="Redis failed"):
            await lent.read(new_names(1), 4)


async def test_the_rest_of_a_value_that_timed_out_does_not_reach_its_buffer():
    resume = asyncio.Event()

    async def stall(_, writer):
        writer.write(b"$4\r\nab")
        await resume.wait()
        writer.write(b"cd\r\n")

    async with scripted(stall, timeout=0.2) as lent:
        with pytest.raises(TimeoutError):
            await lent.read(new_names(1), 4)
        resume.set()
        await asyncio.sleep(0.05)
        assert lent.is_untouched()


async def test_a_server_without_users_is_given_the_password_alone():
    async def log_in(request, writer):
        logins.append(request.split()[4::2])
        refusal = b"-ERR wrong number of arguments for 'auth' command\r\n"
        writer.write(refusal if len(logins[-1]) == 2 else b"+OK\r\n")

    logins = []
    async with scripted(log_in, login="me:secret@") as lent:
        assert await lent.has(new_names(2)) == [False, False]
    assert logins[:2] == [[b"me", b"secret"], [b"secret"]]


async def test_tls_checks_the_server(tmp_path):
    key, certificate = await asyncio.to_thread(certify, tmp_path, f"IP:{HOST}")
    tls = ["--tls-port", "{spare}", "--tls-auth-clients", "no"]
    with Redis(*tls, "--tls-cert-file", certificate, "--tls-key-file", key) as server:
        spec, names = StoreSpec(f"rediss://{HOST}:{server.ports[1]}", PATIENT, {}), new_names(1)
        async with lend(replace(spec, options={"ssl_ca_certs": str(certificate)})) as lent:
            await lent.write(names, [value := os.urandom(LARGE)])
            assert await lent.holds(names, [value])
        async with lend(spec) as lent:
            with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
                await lent.has(names)
        with pytest.raises(ValueError, match="cannot load"):
            async with lend(replace(spec, options={"ssl_ca_certs": str(tmp_path / "missing")})):
                pass


@pytest.mark.parametrize("kind", [Redis, Valkey])
@pytest.mark.parametrize("how", ["renamed", "denied"])
async def test_a_server_needs_no_scripts_and_no_administrative_commands(kind, how):
    renamed = [("--rename-command", name, "") for name in ("EVAL", "EVALSHA", "CONFIG", "INFO")]
    allowed = "+type", "+getrange", "+strlen", "+set", "+touch", "+pexpire", "+unlink"
    denied = ["--user", "default", "on", "nopass", "~*", *allowed]
    with kind(*(sum(renamed, ()) if how == "renamed" else denied)) as server:
        for options in {}, {"ttl": "1h"}:
            async with lend(server.spec(**options)) as lent:
                names = new_names(3)
                await lent.write(names[:2], [b"value", b""])
                await lent.store.touch(names)
                assert await lent.has(names) == [True, True, False]
                assert await lent.holds(names, [b"value", b"", None])
                await lent.store.delete(names)
                assert not any(await lent.has(names))
                if how == "denied":
                    with pytest.raises(PermissionError, match="SCAN"):
                        await lent.store.scan(None)


async def test_start_names_a_command_that_the_server_lacks():
    with (
        Redis("--rename-command", "TYPE", "") as server,
        pytest.raises(ValueError, match=r"unknown command .TYPE"),
    ):
        async with lend(server.spec()):
            pass


async def test_a_scan_lists_only_the_values_of_its_namespace(server, client):
    ours, empty, other = new_names(3)
    client.mset({f"{space}:{other}": "x" for space in ("ab", "[a]*:x", "[a]b")} | {"[a]*:x": "x"})
    client.rpush(f"[a]*:{other}", "item")
    async with lend(server.spec(namespace="[a]*")) as lent:
        await lent.write([ours, empty], [b"value", b""])
        assert await listed(lent) == {ours: 5, empty: 0}


async def test_a_scan_of_valkey_does_not_count_as_a_use():
    with Valkey() as server, redis.Redis(HOST, server.port) as client:
        client.set("sample", b"value")
        [name] = new_names(1)
        client.restore(f"n:{name}", 0, client.dump("sample"), idletime=10_000)
        async with lend(server.spec(namespace="n")) as lent:
            assert await listed(lent) == {name: 5}
            assert client.object("idletime", f"n:{name}") > 5000
            assert await lent.holds([name], [b"value"])
            assert client.object("idletime", f"n:{name}") < 5000


async def test_a_name_that_has_moved_on_from_a_demoted_primary_is_followed(
    server, client, monkeypatch
):
    """A managed service fails over by changing the address of its name."""
    ports, resolve = [server.port], socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, __, *rest, **more: resolve(HOST, ports[0], *rest, **more)
    )
    with Redis() as promoted:
        async with lend(StoreSpec("redis://primary.test", PATIENT, {})) as lent:
            await asyncio.gather(*(lent.write(new_names(1), [b"value"]) for _ in range(4)))
            client.replicaof(HOST, promoted.port)
            with pytest.raises(OSError, match="read only replica"):
                await lent.write(names := new_names(1), [b"value"])
            await asyncio.gather(*(lent.has(names) for _ in range(4)))
            ports[0] = promoted.port
            await lent.write(names, [b"value"])
            assert await lent.holds(names, [b"value"])
