"""Which ports the bytes take, what akv says about that, and what it costs the receiver."""

import asyncio
import math
import subprocess
import time

import pytest

from akv.cli.main import main
from akv.integrations.metrics import read
from akv_nixl import outlet, polling
from akv_nixl.agent import Agent
from tests.rdma.peers import TOKEN_BYTES, serve
from tests.support.logs import logged
from tests.support.slowdown import EMULATED, SLOWDOWN

TOKENS = 512
SIZE = TOKENS * TOKEN_BYTES
NO_SHARED_SLOTS = {"path": "local", "staging_bytes": 0}  # UCX's settings are the defaults


async def move(sender, receiver, key="req"):
    sender.send(ticket := sender.ticket(key, TOKENS), timeout=None)
    await receiver.receive(ticket, timeout=None)
    assert receiver.holds(ticket)


@pytest.fixture
def two_ports(ports):
    if len(ports) < 2:
        pytest.skip("this host has one RDMA port")
    return [each.name for each in ports[:2]]


@pytest.fixture
def calls(monkeypatch):
    """When a receiver has called into its agent."""
    made, progress = [], Agent.progress

    def noting(agent):
        made.append(time.monotonic())
        progress(agent)

    monkeypatch.setattr(Agent, "progress", noting)
    return made


async def calls_a_second(calls, sender, receiver):
    await move(sender, receiver, "first contact")
    calls.clear()
    began = time.monotonic()
    for number in range(4):
        await move(sender, receiver, f"req {number}")
    return (len(calls) - 1) / (time.monotonic() - began)


async def test_the_log_the_status_and_the_metrics_name_the_ports(worker_here, wire, caplog, capsys):
    caplog.set_level("INFO", "akv")
    workers = [await worker_here(**NO_SHARED_SLOTS) for _ in range(2)]
    await move(*workers)
    wire.assert_rdma_carried(SIZE)
    loaded = {name for name, size in wire.by_port().items() if size > SIZE // 4}
    for worker in workers:
        metrics = read(worker.runtime.statistics())
        assert (metrics["network_sessions"], metrics["tcp_fallbacks"]) == ({("rdma",): 1}, {(): 0})
        lanes = [lane for (lane,) in metrics["lane_sessions"]]
        assert all(lane.startswith(("rc_", "dc_")) for lane in lanes)
        assert loaded <= {lane.partition("/")[2] for lane in lanes}
        assert await asyncio.to_thread(main, ["status", worker.runtime.endpoint]) == 0
        assert f"rdma ({lanes[0]}" in capsys.readouterr().out
    assert ["network='rdma'" in line for line in logged(caplog, "peer_connected")] == [True, True]
    assert not logged(caplog, "fell_back_to_tcp")


@pytest.mark.without_rdma
async def test_a_peer_that_keeps_a_worker_off_rdma_is_named_on_both_sides(worker_here, caplog):
    workers = await worker_here(**NO_SHARED_SLOTS), await worker_here("tcp")
    await move(*workers)
    cause = "at the receiver, UCX's TLS is 'tcp'"
    assert [cause in line for line in logged(caplog, "fell_back_to_tcp")] == [True, True]
    assert [each.runtime.statistics().networks for each in workers] == [{"tcp": 1}] * 2


async def test_a_receiver_does_not_poll_for_writes_that_its_device_stores(
    worker_here, calls, monkeypatch
):
    monkeypatch.setattr(polling, "_STALL", math.inf)  # a busy machine would pass for a stall
    assert await calls_a_second(calls, await worker_here(), await worker_here()) <= 10


async def test_it_polls_for_writes_that_turn_out_to_need_it(worker_here, calls, monkeypatch):
    """UCX sends a write over UD as messages, as it does one from a GPU that lacks GPUDirect."""
    monkeypatch.setattr(outlet, "is_one_sided", lambda _: True)
    only_ud = {"transport_options": {"engine_config": "TLS=ud"}}
    assert await calls_a_second(calls, *[await worker_here(**only_ud) for _ in range(2)]) > 10


async def test_a_receiver_that_makes_no_calls_is_not_taken_for_dead(worker_apart):
    hasty = {"UCX_KEEPALIVE_INTERVAL": "200ms", "UCX_UD_TIMEOUT": f"{SLOWDOWN}s"}
    pair = [await worker_apart(environment=hasty) for _ in range(2)]
    for number in range(3):
        await serve(*pair, f"req {number}")
        await asyncio.sleep(1.2 * SLOWDOWN * (number < 2))
    assert [(await each.call("facts")).revoked for each in pair] == [{}, {}]


async def test_each_side_uses_the_port_that_is_nearest_to_its_gpu(worker_apart, two_ports, wire):
    sender, receiver = [await worker_apart(nearest=name) for name in two_ports]
    await serve(sender, receiver, "req", TOKENS)
    lanes = await sender.call("statistic", name="lanes")
    assert {lane.partition("/")[2] for lane in lanes} == {two_ports[0]}
    at_sender, at_receiver = (wire.by_port()[name] for name in two_ports)
    assert at_receiver >= SIZE > at_sender


@pytest.mark.skipif(not EMULATED, reason="it unplugs a port from the switch, so only in the guest")
async def test_a_sender_changes_to_the_receivers_rail_if_its_own_port_has_no_way_there(
    worker_apart, two_ports, wire
):
    subprocess.check_call(["ip", "link", "set", "cable1", "nomaster"])  # noqa: ASYNC221
    try:
        sender, receiver = [await worker_apart(nearest=name) for name in two_ports]
        await serve(sender, receiver, "req", TOKENS)
        lanes = await sender.call("statistic", name="lanes")
    finally:
        subprocess.check_call(["ip", "link", "set", "cable1", "master", "switch"])  # noqa: ASYNC221
    assert {lane.partition("/")[2] for lane in lanes} == {two_ports[1]}
    wire.assert_rdma_carried(SIZE)
