"""S3's permissions and its busy answers, on SeaweedFS with real identities."""

from collections import Counter
from dataclasses import replace

import pytest

import akv
from akv.cli.doctor.stores import examine
from akv.conformance.lending import lend, new_names
from akv_stores.s3 import denials
from tests.support import servers
from tests.support.stores import listed
from tests.transports.stores.s3_proxy import S3Proxy, refusal

s3_server = servers.s3_server

SLOW_DOWN = refusal(503, "SlowDown")


@pytest.fixture
async def proxy(s3_server):
    async with S3Proxy(s3_server.port) as proxy:
        yield proxy


@pytest.fixture
def spec(s3_server, proxy):
    return s3_server.spec(endpoint=proxy.endpoint)


def logged_in(spec, user, **more):
    return replace(spec, options=spec.options | {"access_key_id": user} | more)


def settings(spec, **more):
    return akv.StoreSettings(spec.url, options=spec.options, timeout=spec.timeout, **more)


async def test_a_prefix_is_stored_and_served_without_the_permission_to_list(start, spec, proxy):
    proxy.hides_missing = True
    worker = await start(path="plain", stores=[settings(logged_in(spec, "no-list"))])
    worker.kv.fill(range(4), 32)
    assert (await worker.runtime.publish(akv.Prompt(range(32)), range(4))).tokens == 32
    assert await worker.runtime.lookup(akv.Prompt(range(64))) == 32
    fetched = await worker.runtime.fetch(akv.Prompt(range(64)), range(10, 18))
    assert (fetched.tokens, fetched.shortfall) == (32, None)
    assert worker.kv.holds(range(10, 14), 32)
    assert [each.errors for each in worker.runtime.statistics().stores.values()] == [0]


async def test_a_denied_key_costs_no_second_request_once_the_bucket_is_known(spec, proxy):
    proxy.hides_missing = True
    async with lend(logged_in(spec, "no-list")) as lent:
        for _ in range(2):
            assert not any(await lent.has(new_names(10)))
        assert Counter(each.method for each in proxy.requests) == {"HEAD": 20, "GET": 1}
        with pytest.raises(PermissionError, match="s3:ListBucket"):
            await lent.store.scan(None)


@pytest.mark.parametrize(
    ("user", "more", "code"),
    [
        ("no-list", {"secret_access_key": "hunter2"}, "SignatureDoesNotMatch"),
        ("nobody", {}, "InvalidAccessKeyId"),
    ],
)
async def test_wrong_credentials_are_no_miss(start, spec, proxy, caplog, user, more, code):
    proxy.hides_missing = True
    store = settings(logged_in(spec, user, **more), publish=False)
    worker = await start(path="plain", stores=[store])
    assert await worker.runtime.lookup(akv.Prompt(range(32))) == 0
    found = await examine("store", store)
    assert (found.status, "login" in found.remedy) == ("error", True)
    for text in caplog.text, found.detail:
        assert (code in text, "hunter2" in text) == (True, False)


async def test_a_key_that_is_revoked_is_noticed(spec, proxy, monkeypatch):
    proxy.hides_missing = True
    async with lend(spec) as lent:
        names = new_names(1)
        assert await lent.has(names) == [False]
        proxy.answer = lambda _: refusal(403, "InvalidAccessKeyId")
        monkeypatch.setattr(denials, "_TRUSTED", 0)
        with pytest.raises(OSError, match="InvalidAccessKeyId"):
            await lent.has(names)


async def test_a_login_that_may_not_read_is_told_so(spec, caplog, monkeypatch):
    async with lend(logged_in(spec, "write-only")) as lent:
        with pytest.raises(PermissionError, match="s3:GetObject"):
            await lent.write(names := new_names(1), [b"value"])
        monkeypatch.setattr(denials, "_TRUSTED", 0)
        assert await lent.has(names) == [False]
        assert "s3:GetObject" in caplog.text
    for user, publish, status in (
        ("write-only", True, "error"),
        ("write-only", False, "warning"),
        ("no-read", False, "error"),
    ):
        found = await examine("store", settings(logged_in(spec, user), publish=publish))
        assert (found.status, "s3:GetObject" in found.remedy) == (status, True)
    assert (await examine("store", settings(spec, publish=False))).status == "ok"
    assert (await examine("store", settings(logged_in(spec, "no-list")))).status == "ok"


@pytest.mark.parametrize("hidden", [False, True])
async def test_a_value_that_exists_and_is_denied_is_no_miss(spec, proxy, hidden):
    proxy.hides_missing = hidden
    async with lend(spec) as lent:
        await lent.write(names := new_names(1), [b"value"])
        # Without the right to decrypt a value, only its size can be read.
        denied = ["GET"] if hidden else ["GET", "HEAD"]
        proxy.answer = lambda it: (
            it.method in denied and names[0] in it.path and refusal(403, "AccessDenied")
        )
        with pytest.raises(OSError, match="403"):
            await lent.read(names, 10)


async def test_every_kind_of_request_outlasts_several_busy_answers(spec, proxy):
    def busy(request):
        seen[request.method, request.path] += 1
        return seen[request.method, request.path] <= 3 and SLOW_DOWN

    seen, proxy.answer = Counter(), busy
    async with lend(spec) as lent:
        await lent.write(names := new_names(3), [b"value"] * 3)
        assert await lent.has(names) == [True] * 3
        assert await lent.holds(names, [b"value"] * 3)
        await lent.store.delete(names[1:])
        assert await listed(lent) == {names[0]: 5}


@pytest.mark.parametrize("answer", [SLOW_DOWN, refusal(400, "BadRequest")])
async def test_one_key_that_keeps_failing_loses_no_other(spec, proxy, caplog, monkeypatch, answer):
    monkeypatch.setattr("akv_stores.s3.client._RETRYING", 0.2 / spec.timeout)
    bad, *good = names = new_names(40)  # more than are sent at once
    proxy.answer = lambda request: bad in request.path and answer
    async with lend(spec) as lent:
        with pytest.raises(OSError, match=str(answer[0])):
            await lent.write(names, [b"value"] * len(names))
        assert sum(bad in each.path for each in proxy.requests) in range(1, 6)
        assert await lent.has(names) == [False] + [True] * len(good)
        assert await lent.holds(names, [None] + [b"value"] * len(good))
        assert "1 of 40 keys count as misses" in caplog.text
        with pytest.raises(OSError, match=str(answer[0])):
            await lent.has([bad])


async def test_a_server_that_refuses_everything_is_not_sent_the_whole_batch(spec, proxy):
    proxy.answer = lambda _: refusal(400, "BadRequest")
    async with lend(spec) as lent:
        with pytest.raises(OSError, match="BadRequest"):
            await lent.write(new_names(500), [b"value"] * 500)
    assert len(proxy.requests) < 100


async def test_a_scan_lists_only_the_values_of_its_prefix(s3_server):
    spec = s3_server.spec()
    for ending in "x", "/below", "":
        async with lend(replace(spec, url=spec.url + ending)) as lent:
            await lent.write([*(names := new_names(1)), "notes.txt"], [b"value", b"text"])
            assert await listed(lent) == {names[0]: 5}
