"""A meter and an exporter must show what a `RuntimeCollector` shows, and never hold up a step."""

import asyncio
import os
import random
import threading
from functools import partial
from types import SimpleNamespace
from unittest.mock import ANY

import msgspec
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import akv
from akv.integrations.common import meter
from akv.integrations.common.exporter import Exporter
from akv.integrations.common.meter import Changes, Meter
from akv.integrations.prometheus import RuntimeCollector
from akv.telemetry.statistics import BOUNDS, Counters
from tests.prefix.prompts import OURS, PROMPT
from tests.support.caches import SCOPE, Kv
from tests.support.workers import fails, until


def samples(registry):
    """Return each series' value, without the labels that tell runtimes apart."""
    found = {}
    for family in text_string_to_metric_families(generate_latest(registry).decode()):
        for name, labels, value, *_ in family.samples:
            own = [labels[key] for key in sorted(labels.keys() - {"engine", "rank", "runtime"})]
            if not name.endswith("_created"):
                found[name.removeprefix("akv_"), *own] = value
    return found


class Engine:
    """Steps as an engine does, by a clock of its own, and sends the changes to its frontend."""

    def __init__(self):
        self.source, self.now, self.registry = None, 0.0, CollectorRegistry()
        self.meter = Meter(lambda: self.source, "0")
        classes = {
            each: partial(each, registry=self.registry) for each in (Counter, Gauge, Histogram)
        }
        self._exporter = Exporter("", ["engine"], classes)

    def step(self, seconds=0.0):
        self.now += seconds
        if changes := self.meter.take():
            sent = msgspec.msgpack.encode(changes.to_dict())
            self._exporter.record(Changes.from_dict(msgspec.msgpack.decode(sent)), [0])

    async def go_idle(self):
        """Return the frontend's metrics once the meter wants no more steps."""
        self.meter.touch()
        await until(lambda: self.step(0.05) or not self.meter.pending)
        return samples(self.registry)


@pytest.fixture
def engine(monkeypatch):
    engine = Engine()
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=lambda: engine.now))
    yield engine
    engine.meter.close()


class Counted:
    """A source that counts its readings, and that a test can stall."""

    def __init__(self):
        self.tally, self.readings, self.answering = Counters(), 0, threading.Event()
        self.answering.set()

    def statistics(self):
        self.readings += 1
        self.answering.wait()
        return self.tally.statistics({})


async def test_an_idle_engine_shows_what_a_collector_does(engine, start, tmp_path):
    store = tmp_path / os.fsdecode(b"not \xff text")
    prefill, decode = await start(path="plain", stores=[store]), await start(path="plain")
    engine.source, collected = prefill.runtime, CollectorRegistry()
    collected.register(RuntimeCollector(prefill.runtime))
    for number in range(3):
        ticket = prefill.ticket(str(number))
        await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
        unclaimed = prefill.send(prefill.ticket(f"unclaimed {number}"), claim_timeout=0.001)
        await fails(akv.TicketExpiredError, unclaimed)
        await prefill.runtime.publish(PROMPT, OURS, tokens=24)
        await prefill.runtime.fetch(PROMPT, OURS, tokens=await prefill.runtime.lookup(PROMPT))
        shown, expected = await engine.go_idle(), samples(collected)
        # After a fetch has ended, one more call keeps its entries fresh.
        unsettled = {series: ANY for series in expected if series[0] == "store_calls_total"}
        assert shown == {series: pytest.approx(expected[series]) for series in expected} | unsettled
    assert samples(engine.registry)["transfers_total", "send", "TicketExpiredError"] == 3


async def test_counts_go_on_across_a_new_runtime_and_gauges_start_again(engine, start):
    decode = await start(path="plain")
    for number in 1, 2:
        async with akv.Runtime(Kv().cache, SCOPE, transport="tcp") as engine.source:
            ticket = akv.Ticket("r", source=engine.source.endpoint, tokens=8)
            await asyncio.gather(engine.source.send(ticket, [0]), decode.receive(ticket))
            shown = await engine.go_idle()
            assert (shown["up",], shown["sessions", "tcp"]) == (1, 1)
            await engine.source.lookup(PROMPT)  # no reading sees this before the runtime closes
        engine.source = None
        shown = await engine.go_idle()
        assert (shown["up",], shown["sessions", "tcp"]) == (0, 0)
        assert shown["transfers_total", "send", "ok"] == shown["lookups_total",] == number


async def test_a_transfer_that_ends_after_the_last_order_is_waited_for_but_not_for_ever(
    engine, start
):
    worker = await start(path="plain")
    engine.source, send = worker.runtime, worker.send(worker.ticket())
    assert (await engine.go_idle())["open_transfers",] == 1
    engine.meter.touch()
    later = engine.now + 1
    await until(lambda: engine.step(0.05) or engine.now > later)
    assert engine.meter.pending
    send.cancel()
    await until(lambda: engine.step(0.001) or not engine.meter.pending)
    assert samples(engine.registry)["transfers_total", "send", "TransferCancelledError"] == 1


async def test_steps_do_not_wait_for_a_reading_and_ask_for_few(engine):
    engine.source = source = Counted()
    source.answering.clear()
    for _ in range(1000):
        engine.meter.touch()
        engine.step(1)
    await until(lambda: source.readings)
    assert (source.readings, engine.meter.pending) == (1, True)
    source.answering.set()
    await engine.go_idle()
    before = source.readings
    for _ in range(50):
        engine.meter.touch()
        engine.step(0.005)
        await asyncio.sleep(0.001)
    assert source.readings - before <= 3


async def test_a_stalled_runtime_is_down_and_its_counts_are_not_repeated(engine, monkeypatch):
    def stalled():
        raise TimeoutError

    engine.source = source = Counted()
    source.tally.leased_bytes = source.tally.bytes["send"] = 7
    before = await engine.go_idle()
    with monkeypatch.context() as patch:
        patch.setattr(source, "statistics", stalled)
        assert await engine.go_idle() == before | {("up",): 0}
    assert await engine.go_idle() == before


async def test_a_histogram_has_the_buckets_and_the_sum_of_the_real_durations(engine):
    engine.source, collected, rng = Counted(), CollectorRegistry(), random.Random(0)
    collected.register(RuntimeCollector(engine.source))
    batches = [[0.0], list(BOUNDS[:-1]), [101, 5000, 0.002], [0.0010001] * 3]
    batches += [[10 ** rng.uniform(-4, 3) for _ in range(rng.randint(1, 30))] for _ in range(8)]
    for batch in batches:
        for seconds in batch:
            engine.source.tally.time("send", "move", seconds)
        assert await engine.go_idle() == pytest.approx(samples(collected))
