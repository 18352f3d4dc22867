"""`akv qualify` and `akv doctor` over verbs."""

import asyncio
import ctypes
import json
import resource

import pytest

import akv
from akv.cli.doctor import rdma, worker
from akv.cli.main import main
from akv.cli.qualify.crew import WORKER
from tests.rdma.peers import FEW_SLOTS
from tests.support.caches import SCOPE, Kv
from tests.support.forks import preload, run_forked
from tests.support.slowdown import SLOWDOWN

preload(__name__, WORKER)

_NEW_USER_NAMESPACE = 0x10000000


@pytest.mark.timeout(120 * SLOWDOWN)
def test_verbs_qualify(monkeypatch, capsys, wire):
    for name, value in FEW_SLOTS.items():
        monkeypatch.setenv(f"AKV_{name.upper()}", str(value))
    timeout = f"--timeout={30 * SLOWDOWN}s"
    status = main(["qualify", "--json", "--path=nixl", "--mib=8", timeout])
    report = json.loads(capsys.readouterr().out)
    rows = report["checks"]
    print(*(f"{row['check']}, {row['case']}: {row['detail']}" for row in rows), sep="\n")

    assert (status, report["warnings"]) == (0, [])
    assert {row["network"] for row in rows} == {"rdma"}
    assert [row["status"] for row in rows] == ["passed"] * 10 + ["measured"] * 2
    assert all(row["figures"]["contiguous_gbps"] > 0 for row in rows[-2:])
    wire.assert_rdma_carried(len(rows) * (4 << 20))


async def test_the_doctor_finds_the_ports_and_writes_through_one(ports):
    found = {each.check: each for each in rdma.examine(gpus=0)}
    assert [found[name].status for name in ("RDMA", "memlock")] == ["ok", "ok"]
    assert all(port.name in found["RDMA"].detail for port in ports)
    assert (await worker.DoctorWorker().write_over("cpu", {})).kind == "rdma"


def _start_with_little_to_lock(limit, options):
    async def connect():
        runtimes = [akv.Runtime(Kv().cache, SCOPE, **options) for _ in range(2)]
        async with runtimes[0] as one, runtimes[1] as other:
            await one.connect(other.endpoint)

    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    assert ctypes.CDLL(None).unshare(_NEW_USER_NAMESPACE) == 0  # which drops IPC_LOCK
    print(*rdma.examine(gpus=0), flush=True)
    asyncio.run(connect())


@pytest.mark.without_rdma
@pytest.mark.parametrize("limit", [64 << 10, 8 << 20, 64 << 20])
def test_a_low_limit_on_locked_memory_is_named(listening, limit):
    options = listening | {"transport_options": {"engine_config": "TLS=rc"}}
    result = run_forked(_start_with_little_to_lock, limit, options)
    cause = f"may lock only {limit >> 10:,} KiB"
    assert cause in result.stdout
    assert cause in result.stderr.splitlines()[-1], result.stderr
