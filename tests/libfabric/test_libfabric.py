"""libfabric's TCP provider stands in for EFA, which shares NIXL's plug-in and nothing below it."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

import akv
from tests.libfabric import ADDRESS, OPTIONS
from tests.support import unproven
from tests.support.unproven import unproven_remote
from tests.support.workers import until
from tests.transports.nixl.test_other_backends import (  # noqa: F401 - they run here with this file's fixtures
    QUICK,
    installed,
    test_a_call_that_never_returns_only_delays_the_requests,
    test_a_lost_sender_leaves_nothing_held_and_harms_no_other,
    test_a_write_is_not_done_until_the_receiver_has_counted_it,
    test_an_agent_is_replaced_before_it_has_too_many_peers,
    test_only_slots_are_registered_and_written,
    worker,
)

PLACE = {"listen": f"tcp://{ADDRESS}:0", "peers": [ADDRESS], "insecure": True}


@pytest.fixture
def factory():
    return unproven.over_libfabric


@pytest.fixture
def place():
    return PLACE | {"transport_options": OPTIONS}


async def test_the_fall_back_to_tcp_is_seen(worker):  # noqa: F811
    prefill, decode = await worker(), await worker()
    await decode.runtime.connect(prefill.runtime.endpoint)
    now = decode.runtime.statistics()
    assert (now.paths, now.networks) == ({"nixl-libfabric": 1}, {"tcp": 1})


@pytest.mark.parametrize("delay", [0, 0.01, 0.03, 0.1])
async def test_a_receiver_that_dies_mid_write_fails_no_other(worker, factory, place, delay):  # noqa: F811
    prefill, healthy = await worker(slot_bytes=1 << 16, **QUICK), await worker(**QUICK)
    async with unproven_remote(factory, **place) as child:
        doomed, ticket = prefill.ticket("doomed", 4000), prefill.ticket("spared", 4000)
        send = prefill.send(doomed)
        await child.call("receive", ticket=doomed)
        transfers = prefill.send(ticket), healthy.receive(ticket)
        await asyncio.sleep(delay)
        await child.kill()
        await asyncio.gather(*transfers)
        assert healthy.holds(ticket)
        await asyncio.gather(send, return_exceptions=True)
        await send.released()
        await until(lambda: not prefill.runtime.held())


def test_a_plug_in_that_cannot_load_is_named():
    code = (
        "import asyncio, akv; from tests.support.caches import SCOPE, Kv\n"
        f"runtime = akv.Runtime(Kv().cache, SCOPE, transport_options={OPTIONS}, **{PLACE})\n"
        "asyncio.run(runtime.__aenter__())"
    )
    env = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert akv.TransportError.__name__ in result.stderr
    assert "could not load its LIBFABRIC plug-in" in result.stderr


def test_it_qualifies():
    env = os.environ | {"AKV_TRANSPORT_OPTIONS": json.dumps(OPTIONS)}
    command = [sys.executable, "-m", "akv", "qualify", "--address", ADDRESS, "--mib", "32"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    _, rows = result.stdout.split("Path nixl-libfabric, network tcp")
    assert (rows.count(" passed  "), rows.count("; contiguous ")) == (7, 2)
