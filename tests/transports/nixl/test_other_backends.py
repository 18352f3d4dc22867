"""Back ends other than UCX. `make test-libfabric` runs these on libfabric itself."""

import asyncio
import ctypes
import os
import threading
from dataclasses import replace
from unittest import mock

import pytest

import akv
import akv_nixl
from akv.backends import TransportSpec
from akv.conformance import TransportSuite
from akv.protocol.receiver import sessions
from akv_nixl.unproven import agent, backoff, inlet, watchdog
from tests.support import unproven
from tests.support.caches import SCOPE, Kv
from tests.support.remote import SHAPE
from tests.support.unproven import unproven_remote
from tests.support.workers import fails, until

pytestmark = pytest.mark.host_only

QUICK = {"fence_timeout": 0.05, "rotation_timeout": 1}


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def factory():
    return unproven.over_ucx


@pytest.fixture
def place():
    """The options that put a worker on the network."""
    return {}


@pytest.fixture
def installed(factory, monkeypatch):
    monkeypatch.setattr(akv_nixl, "create", factory)


@pytest.fixture
def worker(installed, place, start):
    """In this order, the gate of `start` goes in front of the factory."""
    uses = "nixl-ucx", "nixl-libfabric", "cma"
    return lambda **options: start(Kv(**SHAPE), uses=uses, **place, **options)


class TestConformance(TransportSuite):
    transport = "tests.support.unproven:over_ucx"


async def test_only_slots_are_registered_and_written(worker):
    prefill, decode = await worker(stage_below=0), await worker(stage_below=0)
    ticket = prefill.ticket(tokens=3000)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))

    assert decode.holds(ticket)
    assert all(write.staged for write in prefill.gate.writes)
    [slots] = prefill.gate.regions
    for each in prefill, decode:
        assert not slots.address <= each.kv.storage[0].data_ptr() < sum(slots)


async def test_a_write_is_not_done_until_the_receiver_has_counted_it(worker, monkeypatch):
    prefill, decode = await worker(), await worker()
    await decode.runtime.connect(prefill.runtime.endpoint)
    count, held = inlet.CountingInlet._count, []
    monkeypatch.setattr(inlet.CountingInlet, "_count", lambda *arguments: held.append(arguments))
    ticket = prefill.ticket()
    transfers = prefill.send(ticket), decode.receive(ticket)
    await until(lambda: held)
    await asyncio.sleep(0.3)
    assert not any(each.done() for each in transfers)

    count(*held[0])
    await asyncio.gather(*transfers)
    assert decode.holds(ticket)


async def test_a_call_that_never_returns_only_delays_the_requests(worker, caplog):
    prefill, decode = await worker(**QUICK), await worker(**QUICK)
    await decode.runtime.connect(prefill.runtime.endpoint)
    over, threads = threading.Event(), []

    def hang(self, *_):
        monkeypatch.undo()
        threads.append(threading.current_thread())
        self.thread._due -= watchdog._PATIENCE
        over.wait()
        raise ConnectionError

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(agent.UnprovenAgent, "write", hang)
        ticket = prefill.ticket()
        await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert decode.holds(ticket)
    assert "is left behind" in caplog.text
    over.set()
    await until(lambda: not threads[0].is_alive())


async def test_an_agent_is_replaced_before_it_has_too_many_peers(worker, monkeypatch):
    monkeypatch.setattr(agent, "MOST_CONNECTIONS", 3)
    prefill, decode = await worker(**QUICK), await worker(**QUICK)
    for number in range(4):
        ticket = prefill.ticket(f"request {number}")
        await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
        assert decode.holds(ticket)
        decode.gate.cut()
    assert decode.runtime.statistics().rotations >= 1


async def test_a_peer_past_the_limit_is_refused_by_name_and_disturbs_no_other(worker, monkeypatch):
    monkeypatch.setattr(agent, "MOST_CONNECTIONS", 2)
    prefill, *decodes = [await worker(**QUICK) for _ in range(4)]
    for decode in decodes[:2]:
        await decode.runtime.connect(prefill.runtime.endpoint)
    with pytest.raises(akv.TransportError, match="its limit of"):
        await decodes[2].runtime.connect(prefill.runtime.endpoint)
    assert prefill.runtime.statistics().rotations == 0


@pytest.mark.parametrize("hangs", [False, True], ids=["error", "hang"])
async def test_a_receiver_that_cannot_be_reached_fails_no_other_and_costs_two_agents(
    worker, monkeypatch, hangs
):
    prefill, lost, healthy = [await worker(**QUICK) for _ in range(3)]
    send_probe, tries = agent.UnprovenAgent.send_probe, []
    joined, over = threading.Event(), threading.Event()

    def probe_all_but_one(self, peer, notification):
        if lost.runtime.endpoint.partition("#")[2] not in peer.name:
            return send_probe(self, peer, notification)
        tries.append(threading.current_thread())
        joined.wait()
        if hangs:
            self.thread._due -= watchdog._PATIENCE
            over.wait()
        raise ConnectionError

    monkeypatch.setattr(agent.UnprovenAgent, "send_probe", probe_all_but_one)
    monkeypatch.setattr(sessions, "_FIRST_TRIES", 1)  # so that one error would fail the healthy
    source = prefill.runtime.endpoint
    try:
        first = asyncio.ensure_future(lost.runtime.connect(source))
        await until(lambda: tries)
        transfers = prefill.send(ticket := prefill.ticket()), healthy.receive(ticket)
        await asyncio.sleep(0.3)  # its probe is behind the other's
        joined.set()
        await asyncio.gather(*transfers)
        assert healthy.holds(ticket)
        for attempt in first, lost.runtime.connect(source):
            with pytest.raises(akv.TransportError):
                await attempt
        with pytest.raises(akv.TransportError, match="2 times, and will try again in"):
            await lost.runtime.connect(source)
        assert len(tries) == 2
    finally:
        joined.set()
        over.set()


def test_only_the_receivers_that_have_failed_last_are_remembered(monkeypatch):
    monkeypatch.setattr(backoff, "_MOST_RECORDS", 2)
    known = backoff.ProbeBackoff()
    for receiver in "kept", "gone", "gone", "kept", "new":
        known.failed(receiver)
    known.require_turn("gone")
    with pytest.raises(ConnectionError, match="2 times"):
        known.require_turn("kept")


@pytest.mark.parametrize("fault", ["freeze", "kill"])
async def test_a_lost_sender_leaves_nothing_held_and_harms_no_other(worker, factory, place, fault):
    decode, healthy = await worker(**QUICK), await worker(**QUICK)
    async with unproven_remote(factory, **place) as child:
        receive = await child.stall_a_write(decode)
        receive.cancel()
        if fault == "kill":
            await child.kill()
        ticket = healthy.ticket()
        await asyncio.gather(healthy.send(ticket), decode.receive(ticket, [200, 201]))
        await receive.released()
        await until(lambda: not decode.runtime.held())
        assert decode.kv.holds([200, 201], ticket.tokens)
        await child.kill()


@pytest.mark.parametrize("factory", [unproven.with_late_writes])
async def test_a_late_write_lands_in_slots_that_nobody_uses_again(worker, factory):
    decode = await worker(**QUICK)
    async with unproven_remote(factory) as child:
        receive = await child.stall_a_write(decode)
        [old] = decode.gate.regions
        receive.cancel()
        await fails(akv.TransferCancelledError, receive)
        await until(lambda: decode.gate.revoked["inlet"] and not decode.runtime.held())
        [new] = decode.gate.regions

        def is_blank(slots):
            return not ctypes.string_at(*slots).strip(b"\0")

        assert is_blank(old)
        child.thaw()
        await until(lambda: not is_blank(old))
        assert is_blank(new)
        assert not decode.kv.written()
        await child.kill()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"backend": "libfabric"}, "listens on loopback, and the LIBFABRIC back end"),
        (
            {"backend": "LIBFABRIC", "engine_config": "TLS=tcp"},
            "engine_config has settings for UCX",
        ),
        ({"backend": "UCX,LIBFABRIC"}, "such as UCX or LIBFABRIC: got 'UCX,LIBFABRIC'"),
    ],
)
def test_options_that_do_not_fit_the_back_end_are_refused(options, complaint):
    with pytest.raises(akv.ConfigError, match=complaint):
        akv.Runtime(Kv().cache, SCOPE, transport_options=options)


def test_ucx_may_be_named_and_a_back_end_that_nixl_lacks_is_refused():
    spec = TransportSpec("name", "cpu", 0, "192.0.2.1", False, {"backend": "ucx"})
    assert [path.name for path in akv_nixl.create(spec).paths] == ["nixl"]
    [path] = akv_nixl.create(replace(spec, options={"backend": "libfabrik"})).paths
    with pytest.raises(ValueError, match=r"no back end 'LIBFABRIK', only .*'LIBFABRIC'"):
        path.open_inlet([])


def test_a_path_with_only_slots_needs_some(monkeypatch):
    monkeypatch.setattr(akv_nixl, "create", unproven.over_ucx)
    with pytest.raises(akv.ConfigError, match="only through slots"):
        akv.Runtime(Kv().cache, SCOPE, settings=akv.Settings(staging_bytes=0))
