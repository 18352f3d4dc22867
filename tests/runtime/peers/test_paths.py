"""Which path two peers use, and what turns shared slots off."""

import asyncio
import errno
import os
import weakref
from types import SimpleNamespace

import pytest
import torch

import akv
import akv_nixl
from akv.backends import TransportSpec
from akv.runtime.peers import data_sockets, paths
from tests.support.caches import SCOPE, Kv
from tests.support.gate import Gate
from tests.support.workers import fails, round_trip, until

pytestmark = pytest.mark.host_only

EITHER = ["shared-slots", "nixl"]


async def path_between(prefill, decode, key="req"):
    """Move a request, and return the path that carried it."""
    ticket, before = prefill.ticket(key, 400), len(prefill.gate.writes)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert decode.holds(ticket)
    assert prefill.paths == decode.paths == {write.path for write in prefill.gate.writes[before:]}
    return prefill.paths.pop()


def transport(memory="cpu", **options):
    return akv_nixl.create(TransportSpec("name", memory, 0, "127.0.0.1", False, options))


async def test_peers_on_one_host_use_shared_slots_and_register_nothing(prefill, decode, gate):
    assert await path_between(prefill, decode) == "shared-slots"
    assert [type(each).__name__ for each in gate.inlets + gate.outlets] == [
        "SharedInlet",
        "SharedOutlet",
    ]


async def test_the_tcp_transport_turns_them_off(pair):
    assert await path_between(*await pair("plain")) == "tcp"


@pytest.mark.parametrize("side", ["sender", "receiver"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"transport_options": {"engine_config": "TLS=tcp"}}, "nixl"),
        ({"transport_options": {"engine_config": "TLS=^sm"}}, "nixl"),
        ({"transport_options": {"engine_config": "TLS=^cma"}}, "shared-slots"),
        ({"staging_bytes": 0}, "nixl"),
        ({"isolation": "off"}, "shared-slots"),
    ],
    ids=str,
)
async def test_one_side_is_enough_to_turn_them_off(start, side, options, expected):
    workers = [await start(uses=[expected], **options), await start(uses=[expected])]
    assert await path_between(*workers[:: 1 if side == "sender" else -1]) == expected


@pytest.mark.parametrize(
    ("value", "expected"), [("tcp,cuda", "nixl"), ("tcp,sm,cuda", "shared-slots")]
)
async def test_the_variable_overrides_the_option(pair, monkeypatch, value, expected):
    monkeypatch.setenv("UCX_TLS", value)
    option = {"engine_config": "TLS=all" if expected == "nixl" else "TLS=tcp"}
    workers = await pair("local", uses=[expected], transport_options=option)
    assert await path_between(*workers) == expected


@pytest.mark.parametrize(
    ("value", "on"),
    [
        *(
            (value, True)
            for value in ["all", "sm,tcp", "shm,rc", "mm,tcp", "posix,tcp", "sysv,tcp", "cma,tcp"]
        ),
        *((value, True) for value in ["^cma", "^tcp", "^mm", "^posix,sysv", "^cuda_ipc"]),
        *((value, False) for value in ["tcp", "rc,ud,self", "tcp,cuda_copy,cuda_ipc", "ib"]),
        *((value, False) for value in ["^sm", "^shm", "^mm,cma", "^posix,sysv,cma"]),
    ],
)
def test_they_are_off_exactly_if_ucx_is_allowed_no_shared_memory(monkeypatch, value, on):
    monkeypatch.setenv("UCX_TLS", value)
    assert transport().shared_slots == on


@pytest.mark.parametrize(
    ("value", "names"),
    [
        ("all", ["cuda-ipc", "nixl"]),
        ("rc,cuda", ["cuda-ipc", "nixl"]),
        ("tcp,cuda_copy", ["nixl"]),
        ("^cuda_ipc", ["nixl"]),
    ],
)
def test_cuda_ipc_is_offered_only_for_a_gpu_and_where_ucx_may_use_it(monkeypatch, value, names):
    monkeypatch.setenv("UCX_TLS", value)
    assert [path.name for path in transport("cuda").paths] == names
    assert [path.name for path in transport().paths] == ["nixl"]


@pytest.mark.parametrize("value", ["all", "memory"])
@pytest.mark.parametrize("origin", ["variable", "option"])
def test_a_setting_that_would_bring_cma_back_is_refused(monkeypatch, origin, value):
    options = {"engine_config": f"TLS=all, SHM_DEVICES={value}"} if origin == "option" else {}
    if origin == "variable":
        monkeypatch.setenv("UCX_SHM_DEVICES", value)
    with pytest.raises(akv.ConfigError, match=f"SHM_DEVICES to '{value}'.*unset it"):
        akv.Runtime(Kv().cache, SCOPE, transport_options=options)


@pytest.mark.parametrize("obstacle", ["no memfd", "no outlet", "another network namespace"])
async def test_peers_fall_back_to_the_network(start, monkeypatch, caplog, obstacle):
    async def greet(family, address, invitation, inner=data_sockets._greet):
        if isinstance(address, str):  # an abstract socket is not seen from another namespace
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        return await inner(family, address, invitation)

    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    caplog.set_level("INFO", "akv")
    prefill, decode = [await start(gate=Gate(), uses=["nixl"]) for _ in range(2)]
    if obstacle == "no memfd":
        monkeypatch.setattr(os, "memfd_create", refuse)
    elif obstacle == "no outlet":
        prefill.gate.open_errors["shared-slots"] = OSError("no room")
    else:
        monkeypatch.setattr(data_sockets, "_greet", greet)

    assert await path_between(prefill, decode) == "nixl"
    assert caplog.text.count("event='path_failed'") == 1
    await until(lambda: len(decode.gate.inlets) == 1)  # the slots have been given up


async def test_a_request_under_way_moves_to_the_network_and_the_next_connection_back(start):
    prefill, decode = [await start(gate=Gate(), uses=EITHER, slot_bytes=4096) for _ in range(2)]
    ticket = prefill.ticket("first", 400)
    prefill.gate.shut(after=3)
    transfers = prefill.send(ticket), decode.receive(ticket)
    await prefill.gate.reached.wait()
    decode.gate.open_errors["shared-slots"] = OSError("no room")
    decode.gate.cut(), prefill.gate.open()

    await asyncio.gather(*transfers)

    assert decode.holds(ticket)
    assert [prefill.gate.writes[end].path for end in (0, -1)] == EITHER
    decode.gate.open_errors.clear()
    decode.gate.cut()
    await until(lambda: decode.paths == {"shared-slots"})
    assert await path_between(prefill, decode) == "shared-slots"


async def test_first_contact_fails_once_every_path_has_failed_three_times(start, caplog):
    caplog.set_level("DEBUG", "akv")
    prefill, decode = await start(gate=Gate()), await start()
    prefill.gate.open_errors = dict.fromkeys(EITHER, OSError("no room"))
    await fails(akv.TransportError, decode.receive(prefill.ticket()), "no room")
    assert caplog.text.count("event='path_failed'") == 6
    prefill.gate.open_errors.clear()
    await round_trip(decode, prefill)
    decode.assert_uses("local")


async def test_with_no_staging_every_range_is_written_in_place(pair, gate, path):
    uses = ["tcp" if path == "plain" else "nixl"]
    prefill, decode = await pair(path, {"dim": 1}, staging_bytes=0, uses=uses)
    assert [await path_between(prefill, decode)] == uses
    assert not any(write.staged for write in gate.writes)
    assert sum(region.length for region in gate.regions) == 64 * decode.kv.cache.page_bytes


@pytest.mark.parametrize(("tls", "total"), [("all", 512 << 20), ("rc,cuda_copy", 384 << 20)])
def test_the_default_slots_of_a_gpu_stay_within_their_stated_total(monkeypatch, tls, total):
    """With stand-ins for the allocations, and for a cache on a GPU."""
    gpu, allocated = torch.device("cuda", 0), []

    def allocate(count, slot_bytes, cache):
        allocated.append((cache, count * slot_bytes))
        return SimpleNamespace(address=0, free=lambda: None)

    monkeypatch.setenv("UCX_TLS", tls)
    monkeypatch.setattr(paths, "DeviceSlots", allocate)
    paths.Paths(transport("cuda"), SimpleNamespace(device=gpu, views=[]), akv.Settings())

    assert {where for where, _ in allocated} == {gpu}
    assert sum(size for _, size in allocated) == total


async def test_a_runtime_that_has_closed_keeps_no_slots():
    async with akv.Runtime(Kv().cache, SCOPE) as runtime:
        own = runtime._lifetime.peers._copy_threads.paths
        slots = [weakref.ref(each._memory) for each in (own._sending, *own._receiving.values())]
    assert [each() for each in slots] == [None, None]


@pytest.mark.parametrize("value", ["sm", "cma,self", "posix,cuda_ipc"])
def test_a_setting_that_leaves_nixl_no_network_is_refused_with_its_remedy(monkeypatch, value):
    monkeypatch.setenv("UCX_TLS", value)
    with pytest.raises(akv.ConfigError, match=r"no network transport.*add tcp"):
        akv.Runtime(Kv().cache, SCOPE)
