"""What a full store keeps of a prompt."""

import threading

import pytest
import redis

import akv
from akv.backends import StoreSpec
from akv.conformance.lending import StoreDriver, new_names
from akv_stores import directory
from tests.support.caches import Kv
from tests.support.servers import HOST, PATIENT, Redis, Valkey


async def test_a_prompt_that_is_larger_than_the_limit_keeps_its_head(start, tmp_path):
    store = akv.StoreSettings(tmp_path, timeout=PATIENT, options={"max_bytes": "256Ki"})
    worker, prompt = await start(path="plain", stores=[store]), akv.Prompt(range(400))
    worker.kv.fill(range(50), 400)
    stored = (await worker.runtime.publish(prompt, range(50))).tokens
    assert 0 < await worker.runtime.lookup(prompt) == stored < 400


async def test_a_directory_reports_on_the_loop_what_it_evicts_and_not_what_is_deleted(tmp_path):
    store = directory.create(StoreSpec(tmp_path.as_uri(), PATIENT, {"max_bytes": "256Ki"}))
    reports, lent, names = [], StoreDriver(store, PATIENT), new_names(100)
    store.on_evicted(lambda gone: reports.append((threading.current_thread(), gone)))
    await lent.start()
    try:
        await lent.write(names, [b"value"] * len(names))
        missing = [name for name, has in zip(names, await lent.has(names), strict=True) if not has]
        await store.delete(names[-3:])
    finally:
        await store.close()
    assert [name for _, gone in reports for name in gone] == missing != []
    assert {thread for thread, _ in reports} == {threading.current_thread()}


LONG = 4096  # tokens, whose entries of 16 KiB and a header come to over 16 MiB


def fill_with_old_values(server):
    """Redis tells the ages of keys apart only to the second."""
    with redis.Redis(HOST, server.port) as client, client.pipeline(transaction=False) as pipeline:
        client.set("sample", bytes(16 << 10))
        value = client.dump("sample")
        for number in range(1000):
            pipeline.restore(f"old:{number}", 0, value, idletime=10_000)
        pipeline.execute()
        assert client.info("stats")["evicted_keys"]


@pytest.mark.parametrize("chunk", [LONG, 256], ids=["at once", "in chunks"])
@pytest.mark.parametrize(
    ("kind", "denied", "options"),
    [
        (Redis, [], {}),
        (Valkey, ["-info"], {}),
        (Redis, ["-info", "-config"], {"max_bytes": "11MiB"}),
    ],
    ids=["from INFO", "from CONFIG", "from the option"],
)
async def test_a_prompt_that_is_larger_than_maxmemory_keeps_its_head(
    start, kind, denied, options, chunk
):
    user = "--user", "akv", "on", ">secret", "~*", "+@all", *denied
    with kind("--maxmemory", "12mb", "--maxmemory-policy", "allkeys-lru", *user) as server:
        fill_with_old_values(server)
        spec = server.spec(username="akv", password="secret", **options)
        store = akv.StoreSettings(spec.url, timeout=PATIENT, options=spec.options)
        kv, pages = Kv(pages=256, page_tokens=16, heads=4, dim=64), range(256)
        worker = await start(kv, path="plain", stores=[store])
        kv.fill(pages, LONG)
        prompt = akv.Prompt(range(LONG))
        for have in range(0, LONG, chunk):
            result = await worker.runtime.publish(prompt, pages, tokens=have + chunk, have=have)
        kv.poison(pages)
        served = (await worker.runtime.fetch(prompt, pages)).tokens
        await worker.runtime.drain(PATIENT)
        assert (result.shortfall, kv.holds(pages, served)) == ("too_long", True)
        assert LONG / 5 < served < LONG
