"""Runtimes on real Redis and S3 servers."""

import asyncio

import pytest
import redis

import akv
from akv.cli.doctor.stores import examine
from tests.support import servers
from tests.support.caches import Kv
from tests.support.workers import pause

redis_server, s3_server = servers.redis_server, servers.s3_server

TOKENS = 400
PROMPT, OURS, THEIRS = akv.Prompt(range(TOKENS)), range(50), range(63, 13, -1)


def settings(server, **limits):
    spec = server.spec()
    return akv.StoreSettings(spec.url, options=spec.options, **{"timeout": spec.timeout} | limits)


async def stock(start, *stores):
    worker = await start(path="plain", stores=stores)
    worker.kv.fill(OURS, TOKENS)
    assert (await worker.runtime.publish(PROMPT, OURS)).tokens == TOKENS
    return worker


async def test_a_prefix_climbs_from_s3_through_redis_to_a_directory(start, request, tmp_path):
    memory, s3 = (settings(request.getfixturevalue(f"{kind}_server")) for kind in ("redis", "s3"))
    await stock(start, s3)
    for tiers in [memory, s3], [tmp_path, memory], [tmp_path]:
        worker = await start(Kv(), path="plain", stores=tiers)
        assert await worker.runtime.lookup(akv.Prompt(range(4000))) == TOKENS
        assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == TOKENS
        assert worker.kv.holds(THEIRS, TOKENS)
        await worker.runtime.drain(60)
        assert list(worker.runtime.statistics().stores.values())[-1].hits == 100


@pytest.mark.parametrize("fault", ["freeze", "kill"])
async def test_a_redis_that_freezes_or_dies_is_a_miss_and_a_warning(start, caplog, tmp_path, fault):
    with servers.Redis() as server:
        store = settings(server)
        await stock(start, store, tmp_path)
        hasty = akv.StoreSettings(store.url, timeout=0.2)
        alone, tiered = [await start(path="plain", stores=s) for s in ([hasty], [hasty, tmp_path])]
        getattr(server, fault)()
        fetches = (worker.runtime.fetch(PROMPT, THEIRS) for worker in (alone, tiered))
        assert [result.tokens for result in await asyncio.gather(*fetches)] == [0, TOKENS]
        assert (alone.kv.written(), tiered.kv.holds(THEIRS, TOKENS)) == (0, True)
        assert "store_failed" in caplog.text


async def test_a_fetch_redials_a_connection_that_the_server_has_closed(start):
    with servers.Redis() as server:
        worker = await stock(start, settings(server, timeout=20))
        await worker.runtime.fetch(PROMPT, THEIRS)
        await pause()
        with redis.Redis("127.0.0.1", server.port) as client:
            client.client_kill_filter(_type="normal")
        await pause()
        assert (await worker.runtime.fetch(PROMPT, THEIRS)).tokens == TOKENS


async def test_the_doctor_tries_s3(s3_server):
    spec = s3_server.spec()
    for secret, status in (s3_server.secret, "ok"), ("hunter2", "error"):
        options = spec.options | {"secret_access_key": secret}
        found = await examine("store", akv.StoreSettings(spec.url, options=options))
        assert (found.status, secret in repr(found)) == (status, False)
    assert "login" in found.remedy
