"""The hit rate, the age of open transfers, and several runtimes in one registry."""

import asyncio
from weakref import WeakSet, WeakValueDictionary

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import akv
from akv.cli import status
from akv.integrations import prometheus
from akv.integrations.prometheus import RuntimeCollector
from akv.protocol import operator
from akv.protocol.request import Request
from tests.prefix.prompts import OURS, PROMPT, other
from tests.support.caches import SCOPE, Kv


def status_of(runtime):
    replies = []
    runtime._answer_operator(operator.encode(operator.OperatorRequest()), replies.append)
    return replies[0]


@pytest.fixture
def registry(monkeypatch):
    """Like the default one, in a process that has made no collector yet."""
    monkeypatch.setattr(prometheus, "_COLLECTORS", WeakValueDictionary())
    monkeypatch.setattr(prometheus, "_NAMED", WeakSet())
    return CollectorRegistry(auto_describe=True)


def scrape(registry, name):
    """Return a metric's values by runtime."""
    families = text_string_to_metric_families(generate_latest(registry).decode())
    samples = [sample for family in families for sample in family.samples]
    assert len({(each.name, *sorted(each.labels.items())) for each in samples}) == len(samples)
    return {each.labels.get("runtime"): each.value for each in samples if each.name == name}


async def test_lookups_are_counted_whether_they_hit_or_miss(start, tmp_path, registry):
    runtime = (await start(path="plain", stores=[tmp_path])).runtime
    await runtime.publish(PROMPT, OURS, tokens=24)
    with akv.PrefixLookup(runtime.catalog, [tmp_path]) as scheduler:
        for prompt in PROMPT, other(1), akv.Prompt(range(9), adapter=akv.UNNAMED):
            await runtime.lookup(prompt)
        await asyncio.wrap_future(scheduler.submit(PROMPT, tokens=20))
        for source in runtime, scheduler:
            registry.register(RuntimeCollector(source))
        assert scrape(registry, "akv_lookups_total") == {None: 3, "1": 1}
        assert scrape(registry, "akv_lookup_hits_total") == {None: 1, "1": 1}
        assert scrape(registry, "akv_lookup_asked_tokens_total") == {None: 89, "1": 20}
        assert scrape(registry, "akv_lookup_found_tokens_total") == {None: 24, "1": 16}
    assert scrape(registry, "akv_up") == {None: 1, "1": 0}
    shown = operator.decode_reply(status_of(runtime))
    assert "Lookups: 3, which found 24 of 89 tokens" in status._lines(shown.status)


async def test_a_runtime_takes_over_the_series_of_one_that_has_closed(start, registry):
    async with akv.Runtime(Kv().cache, SCOPE, transport="tcp") as first:
        registry.register(RuntimeCollector(first))
        registry.register(RuntimeCollector((await start(path="plain")).runtime))
        await first.lookup(PROMPT)
        assert scrape(registry.restricted_registry(["akv_up"]), "akv_up")[None] == 1
        assert scrape(registry, "akv_up") == {None: 1, "1": 1}
    assert scrape(registry, "akv_up") == {None: 0, "1": 1}
    assert scrape(registry, "akv_lookups_total") == {None: 1, "1": 0}
    registry.register(RuntimeCollector((await start(path="plain")).runtime))
    assert scrape(registry, "akv_up") == {None: 1, "1": 1}
    assert scrape(registry, "akv_lookups_total") == {None: 0, "1": 0}


async def test_a_stream_that_nobody_finishes_shows_by_its_age(start, registry):
    worker = await start(path="plain")
    registry.register(RuntimeCollector(worker.runtime))
    assert scrape(registry, "akv_oldest_open_seconds") == {None: 0}
    stream = worker.runtime.stream(worker.ticket("forgotten"))
    await asyncio.sleep(0.05)
    worker.send(worker.ticket("newer"))
    assert scrape(registry, "akv_oldest_open_seconds")[None] >= 0.049
    stream.cancel()


async def test_looking_at_a_runtime_does_not_walk_its_open_transfers(start, monkeypatch):
    worker, walked = await start(path="plain"), []
    for number in range(300):
        worker.runtime.send(worker.ticket(str(number), 8), [0])
    with monkeypatch.context() as patch:
        patch.setattr(Request, "held", walked.append)
        answer = status_of(worker.runtime)
        assert worker.runtime.statistics().open_transfers == 300
    assert (len(operator.decode_reply(answer).status.transfers), walked) == (200, [])
