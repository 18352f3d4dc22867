"""`akv status`, `akv confirm-dead` and `akv doctor`."""

import asyncio
import io
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import akv
from akv.cli.calls import calling
from akv.cli.main import main
from tests.support.caches import Kv
from tests.support.remote import SHAPE, remote
from tests.support.workers import fails, free_address, name_of, round_trip, stall


@pytest.fixture
def akv_(capsys):
    async def run(*arguments):
        status = await asyncio.to_thread(main, list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


async def test_status_shows_each_held_byte_with_its_owner_and_its_proof(start, akv_):
    prefill, decode = await start(path="tcp"), await start(path="tcp", stage_below=0)
    _, receive = await stall(prefill, decode, key="evil\x1b[2J\nkey")
    receive.cancel()
    decode.receive(prefill.ticket(np.str_("waiting"), tokens=1), [63])
    code, out, _ = await akv_("status", decode.runtime.address.removeprefix("tcp://"), "--json")
    status, (held,) = json.loads(out), decode.runtime.held()
    assert (code, status["quarantined_bytes"]) == (0, held.bytes)
    assert [(row["peer"], row["missing"]) for row in status["held"]] == [(held.peer, held.missing)]
    assert [row["state"] for row in status["transfers"]] == ["ended", "open"]
    assert [(row["endpoint"], row["role"]) for row in status["peers"]] == [(held.peer, "sender")]
    decode.assert_uses("tcp")
    _, out, _ = await akv_("status", decode.runtime.endpoint)
    assert "evil\\x1b[2J\\nkey" in out
    assert held.missing in out


async def test_status_shows_the_path_of_each_peer(start, path, akv_):
    prefill, decode = await start(path=path), await start(path=path)
    await round_trip(decode, prefill)
    for worker, peer, role in (prefill, decode, "receiver"), (decode, prefill, "sender"):
        _, out, _ = await akv_("status", worker.runtime.endpoint)
        header, row = out.partition("\nPeers\n")[2].splitlines()[:2]
        assert header.split()[:4] == ["ENDPOINT", "ROLE", "STATE", "PATH"]
        assert row.split()[:4] == [peer.runtime.endpoint, role, "open", name_of(path)]
        _, out, _ = await akv_("status", worker.runtime.endpoint, "--json")
        assert [row["path"] for row in json.loads(out)["peers"]] == [name_of(path)]


class Terminal(io.StringIO):
    def isatty(self):
        return True


async def test_confirm_dead_says_what_is_vouched_for_and_then_frees_the_memory(
    start, akv_, monkeypatch
):
    decode = await start(Kv(**SHAPE), path="tcp", fence_timeout=600)  # nothing else frees it
    async with remote("tcp", own_namespace=True) as prefill:
        receive = await prefill.stall_a_write(decode)
        receive.cancel()
        decode.assert_uses("tcp")
        await prefill.kill()
    command = "confirm-dead", decode.runtime.address, prefill.endpoint
    for stdin, arguments, code, words in [
        (io.StringIO("exited\n"), command, 2, "pass --yes"),
        (Terminal("y\n"), command, 1, "EXITED"),
        (
            Terminal("exited\n"),
            (*command[:2], prefill.endpoint.partition("#")[0]),
            2,
            "names no incarnation",
        ),
    ]:
        monkeypatch.setattr(sys, "stdin", stdin)
        status, _, err = await akv_(*arguments)
        assert (status, words in err, receive.is_released()) == (code, True, False)
    monkeypatch.setattr(sys, "stdin", Terminal("exited\n"))
    size = decode.runtime.held()[0].bytes
    status, _, err = await akv_(*command)
    assert (status, f"holds {size:,} bytes for {prefill.endpoint}" in err) == (0, True)
    await receive.released()
    assert (await akv_(*command, "--yes"))[0] == 0  # a supervisor may say it twice


async def test_with_keys_only_an_operator_may_ask_and_an_operator_is_no_peer(start, akv_, key):
    (fleet, public), (operator, trusted), (stranger, _) = map(key, ["fleet", "operator", "other"])
    worker = await start(path="plain", key=fleet, operators=[trusted])
    address, theirs = worker.runtime.address, ("--runtime-key", public)
    for arguments, code, words in [
        (("--key", operator, *theirs), 0, ""),
        (("--key", fleet), 2, "needs an operator's key"),
        (("--key", stranger, *theirs), 2, "refuses the handshake"),
    ]:
        status, _, err = await akv_("status", address, *arguments)
        assert (status, words in err) == (code, True)
    command = "confirm-dead", address, "0" * 16, "--yes", "--key", fleet
    assert "needs an operator's key" in (await akv_(*command))[2]

    peer = await start(path="plain", key=fleet)
    await peer.runtime.connect(address)
    impostor = await start(path="plain", key=operator, peers={"127.0.0.1": public})
    await fails(akv.TransferTimeoutError, impostor.runtime.connect(address, timeout=0.3))


async def test_a_refusal_is_reported_without_waiting_for_the_timeout(start, key):
    (fleet, public), (stranger, _) = key("fleet"), key("stranger")
    worker = await start(path="plain", key=fleet)
    with calling(worker.runtime.address, str(stranger), public) as caller:
        await fails(akv.UntrustedPeerError, asyncio.wait_for(caller.ask(b"", 600), 20))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["status", free_address(), "--timeout", "0.05"], "nothing answered"),
        (["status", "nonsense"], "malformed address"),
        (["status", "127.0.0.1:1", "--key", "/nonexistent"], "cannot read the key file"),
    ],
    ids=["nobody", "address", "key"],
)
async def test_a_mistake_gets_a_message(akv_, arguments, words):
    status, out, err = await akv_(*arguments)
    assert (status, out, words in err) == (2, "", True)


async def test_watch_repeats_until_ctrl_c(start):
    worker, pipe = await start(path="plain"), asyncio.subprocess.PIPE
    command = sys.executable, "-m", "akv", "status", worker.runtime.address, "--watch", "--json"
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    try:
        for _ in range(2):
            assert (
                json.loads(await process.stdout.readline())["endpoint"] == worker.runtime.endpoint
            )
    finally:
        process.send_signal(signal.SIGINT)
    assert ((await process.communicate())[1], process.returncode) == (b"", 130)


async def test_doctor_names_the_path_and_warns_of_tcp_on_a_host_with_rdma(akv_, monkeypatch, sysfs):
    sysfs.port(0)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")  # so also on a host that has real ports
    monkeypatch.setenv("AKV_PEER_TIMOUT", "3")
    status, out, _ = await akv_("doctor", "--json")
    found = {finding["check"]: finding for finding in json.loads(out)["findings"]}
    assert (status, found["settings"]["status"]) == (1, "error")
    assert "UCX" in found["NIXL back ends"]["detail"]
    assert "the right bytes, over shared-slots, at" in found["cpu self-test"]["detail"]
    assert "the right bytes, over nixl (tcp/lo)" in found["cpu over NIXL"]["detail"]
    assert "falls back to TCP" in found["between hosts"]["detail"]
    assert all(each["remedy"] for each in found.values() if each["status"] != "ok")


def test_ctrl_c_while_a_command_is_still_importing_leaves_no_traceback(tmp_path):
    (tmp_path / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([sys.executable, "-m", "akv", "doctor"], env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
