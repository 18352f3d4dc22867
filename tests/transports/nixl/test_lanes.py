"""Which network a peer really uses, and what is said when a host's RDMA goes unused."""

import asyncio
import resource

import pytest

import akv
from akv.cli.main import main
from akv.integrations.metrics import read
from akv_nixl import obstacles
from akv_nixl.devices import AgentAddresses
from akv_nixl.lanes import is_one_sided, lanes_for_writes, network_of
from tests.support.caches import SCOPE, Kv
from tests.support.logs import logged
from tests.support.workers import round_trip

pytestmark = pytest.mark.host_only

EXPECTED = {"local": ("local", {}), "tcp": ("tcp", {"tcp/lo": 1}), "plain": ("tcp", {})}


async def status_of(worker, capsys):
    assert await asyncio.to_thread(main, ["status", worker.runtime.endpoint]) == 0
    return capsys.readouterr().out


async def test_the_log_the_status_and_the_metrics_name_it(sysfs, pair, path, caplog, capsys):
    caplog.set_level("INFO", "akv")
    workers = await pair(path)
    await round_trip(*workers)
    network, lanes = EXPECTED[path]
    for worker in workers:
        metrics = read(worker.runtime.statistics())
        assert metrics["network_sessions"] == {(network,): 1}
        assert metrics["lane_sessions"] == {(lane,): count for lane, count in lanes.items()}
        assert metrics["tcp_fallbacks"] == {(): 0}
        shown = f"{network} (tcp/lo)" if lanes else f"{network}  "
        assert shown in await status_of(worker, capsys)
    said = f"network={network!r} lanes={next(iter(lanes), None)!r}"
    assert [said in line for line in logged(caplog, "peer_connected")] == [True, True]
    assert not logged(caplog, "fell_back_to_tcp")


async def test_both_sides_say_loudly_that_a_host_with_rdma_is_on_tcp(sysfs, pair, caplog, capsys):
    sysfs.port(0, given=False)
    workers = await pair("tcp")
    await round_trip(*workers)
    cause = "at the sender, /dev/infiniband has no node that this process can open for mlx5_0"
    assert [cause in line for line in logged(caplog, "fell_back_to_tcp")] == [True, True]
    for worker in workers:
        assert read(worker.runtime.statistics())["tcp_fallbacks"] == {(): 1}
        warning = f"WARNING: 1 of these use TCP and not RDMA, because {cause}"
        assert warning in await status_of(worker, capsys)


@pytest.mark.parametrize(
    ("state", "options", "cause"),
    [
        ("1: DOWN", {}, "no port of mlx5_0 is active"),
        ("4: ACTIVE", {"loopback": True}, "listens on loopback"),
        ("4: ACTIVE", {"config": "TLS=tcp"}, "TLS is 'tcp'"),
        ("4: ACTIVE", {"config": "NET_DEVICES=lo"}, "NET_DEVICES is 'lo'"),
    ],
)
def test_the_cause_is_named(sysfs, opened, state, options, cause):
    sysfs.port(0, state=state)
    inlet, _ = opened(**options)
    assert cause in inlet._agent.backend.addresses.unused


def test_the_side_that_lacks_rdma_is_named():
    has, lacks = AgentAddresses((), ("mlx5_0:1",), ""), AgentAddresses((), (), "")
    causes = [network_of(("tcp/eth0",), *sides).fallback for sides in [(has, lacks), (has, has)]]
    assert causes[0] == "the receiver has no RDMA device"
    assert "no way from the sender's mlx5_0:1 to the receiver's mlx5_0:1" in causes[1]
    assert network_of(("tcp/eth0",), lacks, lacks).fallback is None


def described(*lanes):
    """Return lanes as `ucp_ep_print_info` prints them."""
    return "\n".join(
        f"#  lane[{number}]: {number + 8:2}:{name} md[2]   -> md[2]/ib/sysdev[3] seg 8256 {roles}"
        for number, (name, roles) in enumerate(lanes)
    )


@pytest.mark.parametrize(
    ("lanes", "kind", "shown", "one_sided"),
    [
        (
            [("dc_mlx5/mlx5_0:1.0", "am"), ("rc_mlx5/mlx5_1:1.0", "rma_bw#0"),
             ("rc_mlx5/mlx5_1:1.1", "rma_bw#1"), ("ud_mlx5/mlx5_0:1.0", "keepalive wireup")],
            "rdma", ["rc_mlx5/mlx5_1:1"], True,
        ),
        ([("ud_verbs/rxe0:1.0", "am am_bw#0")], "rdma", ["ud_verbs/rxe0:1"], False),
        (
            [("rc_verbs/bnxt_re0:1.0", "rma_bw#0 am"), ("tcp/eth0.100.0", "rma_bw#1")],
            "rdma", ["rc_verbs/bnxt_re0:1", "tcp/eth0.100"], False,
        ),
        (
            [("tcp/eth0.0", "rma_bw#0 am"), ("cuda_ipc/cuda.0", "rma_bw#1")],
            "local", ["cuda_ipc/cuda"], False,
        ),
        ([], "unknown", [], False),
    ],
)  # fmt: skip
def test_the_lanes_that_carry_writes_decide(lanes, kind, shown, one_sided):
    network = network_of(lanes_for_writes(described(*lanes)), *[AgentAddresses((), (), "")] * 2)
    assert (network.kind, list(network.lanes), is_one_sided(network)) == (kind, shown, one_sided)


@pytest.mark.parametrize("transports", ["rc_verbs,ud_verbs,self", "rc", "^tcp"])
def test_verbs_alone_on_loopback_are_refused_by_name(monkeypatch, transports):
    monkeypatch.setenv("UCX_TLS", transports)
    with pytest.raises(akv.ConfigError, match="leaves out TCP, and a runtime that listens on loop"):
        akv.Runtime(Kv().cache, SCOPE)


def test_verbs_alone_with_no_port_are_refused_by_name(sysfs, opened):
    with pytest.raises(ValueError, match="leaves out TCP, and this host has no RDMA device"):
        opened("TLS=rc")
    sysfs.port(0, given=False)
    with pytest.raises(ValueError, match="leaves out TCP, and /dev/infiniband has no node"):
        opened("TLS=rc")


@pytest.mark.parametrize(
    ("limit", "capabilities", "users", "limited"),
    [
        (8 << 20, "a80425fb", "0 0 4294967295", True),  # Docker's default
        (8 << 20, "a80465fb", "0 0 4294967295", False),  # with IPC_LOCK
        (8 << 20, "1ffffffffff", "0 1000 1", True),  # in a rootless container
        (resource.RLIM_INFINITY, "0", "0 0 4294967295", False),
    ],
)
def test_a_limit_on_locked_memory_is_seen(sysfs, limit, capabilities, users, limited):
    sysfs.port(0)
    sysfs.lock_at_most(limit, capabilities, users)
    assert ("only 8,192 KiB" in obstacles.memlock_hint()) == limited


def test_ucx_is_not_given_a_port_whose_buffers_it_could_not_lock(sysfs, opened, created):
    sysfs.port(0)
    for limit, pinned in (64 << 10, 0), (1 << 30, 1023 << 20):
        sysfs.lock_at_most(limit, pinned=pinned)
        with pytest.raises(
            RuntimeError, match=f"because this process may lock only {limit >> 10:,}"
        ):
            opened()
    assert not created
    opened("TLS=tcp")
    sysfs.lock_at_most(8 << 20)
    assert opened()[1] == ["lo", "mlx5_0:1"]
