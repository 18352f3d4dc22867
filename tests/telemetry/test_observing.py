"""Statistics, Prometheus, OpenTelemetry and checksums."""

import asyncio
import copy
import ctypes
import dataclasses
import json

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest

import akv
from akv.copy import checksums
from akv.copy.copier import copier_for
from akv.copy.device import DeviceCopier
from akv.integrations.prometheus import RuntimeCollector
from akv.runtime.peers import paths
from tests.support.caches import SCOPE, Kv
from tests.support.workers import fails, pause, stall, until


async def test_statistics_count_outcomes_bytes_phases_and_quarantine(pair, gate):
    prefill, decode = await pair("tcp", stage_below=0)
    ticket = prefill.ticket("good")
    receive = decode.receive(ticket)
    await pause()
    await asyncio.gather(prefill.send(ticket), receive)
    send, receive = await stall(prefill, decode)
    receive.cancel()
    await pause()
    now, pages = decode.runtime.statistics(), 3 * decode.kv.cache.page_bytes
    assert now.transfers == {"receive": {"ok": 1, "TransferCancelledError": 1}}
    assert now.bytes == {"receive": decode.kv.bytes_of(20)}
    assert (now.open_transfers, now.leased_bytes, now.quarantined_bytes) == (1, pages, pages)
    assert (now.peers, now.paths, now.rotations) == (1, {"nixl": 1}, 0)
    assert min(now.oldest_quarantine_seconds, now.phases["receive"]["wait"].seconds) > 0.29
    gate.open()
    await asyncio.gather(send.released(), receive.released())
    with decode.runtime._lifetime.peers._driver.step() as core:
        core.renew()
    later = decode.runtime.statistics()
    assert (later.leased_bytes, later.oldest_quarantine_seconds, later.rotations) == (0, 0, 1)
    assert [later.phases["receive"][each].count for each in ("wait", "move", "release")] == [2] * 3
    assert later.phases["receive"]["release"].buckets[0.1] == 1
    assert now.leased_bytes == pages
    assert copy.deepcopy(now) == now
    assert json.loads(json.dumps(dataclasses.asdict(now)))["transfers"] == now.transfers
    with pytest.raises(AttributeError):
        now.rotations = 0


async def test_prometheus_scrapes_from_any_thread_and_its_labels_do_not_grow(start, tmp_path):
    prefill, decode = (
        await start(path="plain"),
        await start(path="plain", stores=[tmp_path / 'a"\nb']),
    )
    registry, sizes = CollectorRegistry(), []
    registry.register(RuntimeCollector(decode.runtime))
    for number in range(3):
        ticket = prefill.ticket(f"secret-{number}")
        await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
        await decode.runtime.fetch(akv.Prompt(range(8)), [0])
        text = (await asyncio.to_thread(generate_latest, registry)).decode()
        sizes.append(len(text.splitlines()))
    assert sizes == sizes[:1] * 3
    assert "secret" not in text
    unstarted = RuntimeCollector(akv.Runtime(Kv().cache, SCOPE))
    assert [(metric.name, metric.samples[0].value) for metric in unstarted.collect()] == [
        ("akv_up", 0)
    ]
    labels = {"kind": "receive", "outcome": "ok"}
    assert registry.get_sample_value("akv_transfers_total", labels) == 3
    assert (
        registry.get_sample_value("akv_store_misses_total", {"store": str(tmp_path / 'a"\nb')}) == 6
    )
    assert 'akv_phase_seconds_bucket{kind="receive",le="+Inf",phase="move"} 3.0' in text


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return lambda: {span.name: span for span in exporter.get_finished_spans()}


@pytest.mark.parametrize("has_own", [False, True])
async def test_a_receives_span_follows_its_sends(prefill, decode, spans, has_own):
    ticket, tracer = prefill.ticket(), trace.get_tracer("host")
    with trace.use_span(own := tracer.start_span("decode") if has_own else trace.INVALID_SPAN):
        receive = decode.receive(ticket)
    with tracer.start_as_current_span("prefill") as parent:
        send = prefill.send(ticket)
    await asyncio.gather(send, receive)
    sent, received = spans()["akv.send"], spans()["akv.receive"]
    assert sent.parent.span_id == parent.context.span_id
    assert received.start_time < sent.start_time
    assert received.attributes["akv.bytes"] == decode.kv.bytes_of(20)
    assert received.parent.span_id == (own if has_own else sent).context.span_id
    assert [link.context.span_id for link in received.links] == [sent.context.span_id] * has_own


async def test_a_failed_transfers_span_lasts_until_its_release(pair, spans, gate):
    _, receive = await stall(*await pair("tcp", stage_below=0))
    receive.cancel()
    assert "akv.receive" not in spans()
    gate.open()
    await receive.released()
    assert spans()["akv.receive"].attributes["error.type"] == "TransferCancelledError"


async def test_a_faulty_span_processor_stops_nothing(prefill, decode, spans, monkeypatch):
    for method in "on_start", "on_end":
        monkeypatch.setattr(SimpleSpanProcessor, method, lambda *_, **__: 1 / 0)
    for key in "a", "b":
        ticket = prefill.ticket(key)
        await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
        assert decode.holds(ticket)
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: 1 / 0)


@pytest.mark.host_only
@pytest.mark.parametrize("isolation", ["off", "always"], ids=["in place", "staged"])
@pytest.mark.parametrize("copier", [copier_for, DeviceCopier], ids=["numpy", "torch"])
async def test_a_checksum_catches_one_bit_that_the_fabric_flips(
    start, gate, monkeypatch, isolation, copier
):
    for module in checksums, paths:
        monkeypatch.setattr(module, "copier_for", copier)
    prefill = await start(path="plain")
    theirs = Kv(page_tokens=4, axes="page head kv token dim")
    decode = await start(
        theirs, path="plain", stage_below=0, isolation=isolation, checksum=isolation == "off"
    )
    ticket = prefill.ticket("clean")
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket, checksum=True))
    assert decode.holds(ticket)

    send, receive = await stall(prefill, decode, checksum=isolation != "off")
    ctypes.c_uint8.from_address(int(gate.writes[-1].sources[-1].starts()[-1])).value ^= 1
    gate.open()
    for transfer in receive, send:
        await fails(akv.ChecksumError, transfer, "of layers 0 to 1, written .*, differ")
    await until(lambda: not decode.leased and not prefill.leased)
