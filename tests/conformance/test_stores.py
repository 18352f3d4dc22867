"""Every store that ships meets the contract, and the suite catches one that does not."""

import asyncio
import os
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from akv.backends import STORE_ENTRY_POINTS, StoreSpec
from akv.conformance import StoreSuite
from akv.conformance.lending import lend, new_names
from akv_stores import directory
from tests.support import servers
from tests.support.redis_groups import Cluster
from tests.support.servers import HOST, PATIENT, program

redis_server, s3_server = servers.redis_server, servers.s3_server


class TestDirectory(StoreSuite):
    @pytest.fixture
    def spec(self, tmp_path):
        return StoreSpec(tmp_path.as_uri(), PATIENT, {"max_bytes": "64MiB"})


class TestRedis(StoreSuite):
    @pytest.fixture
    def spec(self, redis_server):
        return redis_server.spec()


class TestValkeyCluster(StoreSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        with Cluster(servers.Valkey) as cluster:
            yield cluster

    @pytest.fixture
    def spec(self, cluster):
        return cluster.nodes[0].spec()


class TestS3(StoreSuite):
    @pytest.fixture
    def spec(self, s3_server):
        return s3_server.spec()


class Relay:
    """Stands before a server, and passes requests on, holds them, or answers them with `reply`."""

    def __init__(self, port):
        self.target, self.holding, self.reply = port, False, None
        self.requests, self.tasks = 0, set()

    async def __aenter__(self):
        self.server = await asyncio.start_server(self.serve, HOST, 0)
        self.endpoint = f"http://{HOST}:{self.server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.server.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)

    async def serve(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        answers, server = await asyncio.open_connection(HOST, self.target)
        self.tasks.add(asyncio.create_task(self.answer(answers, writer)))
        with suppress(OSError, asyncio.CancelledError):
            while data := await reader.read(1 << 20):
                self.requests += data.count(b" HTTP/1.1\r\n")
                if self.reply is not None:
                    writer.write(self.reply)
                    break
                if not self.holding:
                    server.write(data)
        writer.close()
        server.close()

    async def answer(self, answers, writer):
        while data := await answers.read(1 << 20):
            writer.write(data)


def calls(lent, names):
    return [
        lambda: lent.has(names),
        lambda: lent.read(names, 10),
        lambda: lent.write(names, [b"later"] * len(names)),
        lambda: lent.store.delete(names),
    ]


@pytest.mark.parametrize("reply", [b"", b"nonsense\r\n\r\n"])
async def test_s3_fails_after_one_retry_and_works_again(s3_server, reply):
    async with (
        Relay(s3_server.port) as relay,
        lend(s3_server.spec(endpoint=relay.endpoint)) as lent,
    ):
        await lent.write(names := new_names(1), [b"value"])
        relay.reply = reply
        for call in calls(lent, names):
            relay.requests = 0
            with pytest.raises(OSError, match="S3 failed"):
                await call()
            assert relay.requests in (1, 2)
        relay.reply = None
        assert await lent.holds(names, [b"value"])


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
async def test_s3_prefers_its_option_to_a_variable(s3_server, monkeypatch, variable):
    async with Relay(s3_server.port) as relay:
        monkeypatch.setenv(variable, relay.endpoint)
        async with lend(s3_server.spec()) as lent:
            assert await lent.has(new_names(1)) == [False]
        assert relay.requests == 0


async def test_a_silent_s3_times_out(s3_server):
    async with Relay(s3_server.port) as relay:
        relay.holding = True
        async with lend(s3_server.spec(0.2, endpoint=relay.endpoint)) as lent:
            failures = await asyncio.gather(
                *(call() for call in calls(lent, new_names(200))), return_exceptions=True
            )
            assert [type(failure) for failure in failures] == [TimeoutError] * 4


async def test_s3_does_not_take_a_refusal_for_a_miss(s3_server):
    async with lend(s3_server.spec(secret_access_key="hunter2")) as lent:
        for call in calls(lent, new_names(1)):
            with pytest.raises(OSError, match="403") as caught:
                await call()
            assert "hunter2" not in str(caught.value)


async def test_s3_takes_a_prefix_as_text_and_its_login_from_the_environment(s3_server, monkeypatch):
    spec = s3_server.spec()
    for name, value in spec.options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", spec.options["endpoint"])
    async with lend(StoreSpec(f"{spec.url}/caf%C3%A9%20%2520+", PATIENT, {})) as lent:
        await lent.write(names := new_names(1), [b"value"])
    path = f"{spec.url.removeprefix('s3://')}/caf%C3%A9%20%2520%2B/{names[0]}"
    assert s3_server.ask(s3_server.ports[2], "GET", f"/buckets/{path}") == 200
    async with lend(replace(spec, url=f"{spec.url}/other")) as lent:
        assert await lent.has(names) == [False]


class Broken:
    """The directory store with one planted fault, which the option `fault` names."""

    def __init__(self, spec):
        self.fault = spec.options["fault"]
        self.store = directory.create(StoreSpec(spec.url, spec.timeout, {}))
        self.entries = Path(spec.url.removeprefix("file://")) / "akv-store" / "entries"

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def has(self, names):
        if self.fault == "names are cut":
            return [any(self.entries.glob(f"{name[:64]}*")) for name in names]
        return await self.store.has(sorted(names) if self.fault == "names are sorted" else names)

    async def read(self, names, buffers):
        sizes = await self.store.read(names, buffers)
        if self.fault == "reads go on":
            asyncio.get_running_loop().call_later(0.05, buffers[0].__setitem__, 0, 0)
        if self.fault == "sizes are cut":
            return [min(size, len(buffer)) for size, buffer in zip(sizes, buffers, strict=True)]
        return sizes

    async def write(self, names, buffers):
        if self.fault != "writes are in place":
            return await self.store.write(names, buffers)
        for name, buffer in zip(names, buffers, strict=True):
            with (self.entries / name).open("wb", buffering=0) as file:
                for start in range(0, len(buffer), 4096):
                    file.write(buffer[start : start + 4096])
        return None

    async def scan(self, cursor):
        batch, cursor = await self.store.scan(cursor)
        return batch, None if self.fault == "scans end early" else cursor

    async def delete(self, names):
        if self.fault != "nothing is deleted":
            await self.store.delete(names)

    async def close(self):
        await self.store.close()
        if self.fault == "descriptor leaks":
            leaked.append(os.open(os.devnull, os.O_RDONLY))


leaked = []


@pytest.mark.parametrize(
    ("fault", "test", "complaint"),
    [
        ("names are cut", "test_every_digit_of_a_name_counts", "two names share"),
        ("names are sorted", "test_answers_follow_the_order_of_the_names", "wrong answer"),
        ("sizes are cut", "test_a_value_that_does_not_fit_gives_its_start", "seemed to fit"),
        ("reads go on", "test_a_call_that_has_ended_is_done_with_its_buffers", "buffer changed"),
        ("nothing is deleted", "test_delete_removes_only_what_it_names", "went wrong"),
        ("scans end early", "test_a_scan_lists_every_value_while_others_are_deleted", "missed"),
        ("writes are in place", "test_no_part_of_a_value_is_ever_seen", "a part of a value"),
        ("descriptor leaks", "test_no_thread_descriptor_or_task_is_left", os.devnull),
    ],
)
async def test_the_suite_catches_a_planted_fault(tmp_path, fault, test, complaint):
    suite = type("Suite", (StoreSuite,), {"factory": f"{__name__}:Broken", "linger": 0.3})()
    try:
        with pytest.raises(AssertionError, match=complaint):
            await getattr(suite, test)(StoreSpec(tmp_path.as_uri(), PATIENT, {"fault": fault}))
    finally:
        while leaked:
            os.close(leaked.pop())


def create(url, **options):
    factory = entry_points(group=STORE_ENTRY_POINTS)[url.partition(":")[0]].load()
    return factory(StoreSpec(url, PATIENT, options))


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("file://relative/path", "absolute path"),
        ("file:relative", "absolute path"),
        ("file:///a%00b", "null character"),
        ("file:///a#b", "percent-encode"),
        ("file:///a?max_bytes=lots", "max_bytes must be a size.*'lots'"),
        ("file:///a?max_bytes=0", "max_bytes must be a size"),
        ("file:///a?size=1GB", "no option 'size': it takes max_bytes"),
        ("redis://:hunter2@", "no host"),
        ("redis://:hunter2@localhost:port", "port"),
        ("redis://:hunter2", "no host"),
        ("redis://user:hunter2", "port"),
        ("redis://:hunter2@[localhost", "malformed host"),
        ("redis://:hunter2@localhost/cache", "database's number"),
        ("redis://user:1/hunter2@localhost", "percent-encode"),
        ("redis://user:1?hunter2@localhost", "percent-encode"),
        ("valkey://:hunter2@localhost?ttl=nan", "ttl must be"),
        ("valkey://:hunter2@localhost?ttl=0", "ttl must be"),
        ("valkeys://:hunter2@localhost?colour=red", "no option 'colour'"),
        ("redis://:hunter2@localhost?ssl_ca_certs=ca.pem", "no option 'ssl_ca_certs'"),
        ("redis://:hunter2@a:26379,b:26379", "seeds=host:port"),
        ("redis://a?seeds=b:port", "seeds must be"),
        ("redis://a?seeds=:hunter2%40b", "seeds must be"),
        ("redis://:hunter2@a?max_bytes=0", "max_bytes must be"),
        ("s3://bucket?profile=a&secret_access_key=hunter2", "both a profile and a login"),
        ("s3:///prefix", "s3://bucket/prefix"),
        ("s3://key:hunter2@bucket", "s3://bucket/prefix"),
        ("s3://bucket/a/../b", "wrong"),
        ("s3://bucket?secret_access_key=hunter2&colour=red", "no such option.*colour"),
        ("s3://bucket?endpoint=http://key:hunter2@localhost", "endpoint must be"),
        ("s3://bucket?endpoint=localhost:9000", "endpoint must be"),
        ("s3://bucket?access_key_id=a&secret_access_key=hunter2&allow_http=maybe", "maybe"),
    ],
)
def test_a_mistake_is_named_and_no_password_is_shown(url, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        create(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "client", "extra"),
    [("valkey://localhost", "redis", "redis"), ("s3://b", "obstore", "s3")],
)
def test_a_missing_client_says_how_to_install_it(monkeypatch, url, client, extra):
    for name in list(sys.modules):
        if name.startswith((f"akv_stores.{extra}.", f"{client}.")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(ImportError, match=rf"pip install 'akv-runtime\[{extra}\]'"):
        create(url)


def test_a_missing_server_skips_unless_it_is_required(monkeypatch):
    outcomes = pytest.skip.Exception, pytest.fail.Exception
    for required, outcome in zip(("", "1"), outcomes, strict=True):
        monkeypatch.setenv("PYTEST_AKV_REQUIRE_SERVERS", required)
        with pytest.raises(outcomes, match="no-such-server is not installed") as caught:
            program("no-such-server")
        assert caught.type is outcome
