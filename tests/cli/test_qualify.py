"""That `akv qualify` passes honest transports, and fails on the right row for each kind of liar."""

import asyncio
import json
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import akv
from akv.cli import hosts
from akv.cli.children import ChildError
from akv.cli.main import main
from akv.cli.qualify import command, transfers
from akv.cli.qualify.crew import WORKER, LocalWorker
from akv.cli.qualify.options import Limits
from akv.runtime.control.keys import generate
from tests.support.forks import forks, preload, run_script, running, start_as_a_copy
from tests.support.workers import free_address

pytestmark = pytest.mark.host_only

preload(WORKER, "tests.support.liars")

COMMAND = Path(akv.__file__).with_name("__main__.py"), "qualify"
FAULTS = "frozen-writer", "killed-writer", "frozen-receiver"
# Small slots cut a small request into several writes.
SMALL = {"SLOT_BYTES": "512Ki", "STAGING_BYTES": "4Mi", "SPARE_BYTES": "1Mi"}
SMALL |= {"FENCE_TIMEOUT": "50ms"}
BRISK = "--watch", "20ms"  # for a transport whose late bytes, if any, come before its report


@pytest.fixture
def qualify(capsys, monkeypatch, tmp_path):
    """Runs the command with these `AKV_*` variables, and returns its status and its report."""
    (installed := tmp_path / "liars-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: liars\n")
    names = {"mapping": "mapping", "lying-tcp": "tcp", "narrow": "narrow"}
    entries = [f"{name} = tests.support.liars:{function}" for name, function in names.items()]
    (installed / "entry_points.txt").write_text("\n".join(["[akv.transports]", *entries]))
    forks()  # the tests' own fork server, which has imported the worker
    monkeypatch.syspath_prepend(tmp_path)
    before = set(multiprocessing.active_children())

    def qualify(*arguments, **variables):
        for name, value in (SMALL | variables).items():
            monkeypatch.setenv(f"AKV_{name}", json.dumps(value) if type(value) is dict else value)
        status = main(["qualify", "--json", "--mib", "4", *arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else err

    yield qualify
    assert set(multiprocessing.active_children()) <= before, "a worker has outlived the command"


def outcomes(report):
    return [(row["check"], row["case"], row["status"]) for row in report["checks"]]


def details(report):
    return [row["detail"] for row in report["checks"]]


def test_every_path_of_one_host_passes_and_is_named(qualify, tmp_path):
    status, report = qualify(*BRISK, STORES=str(tmp_path / "store"), LISTEN="tcp://0.0.0.0:1")
    assert (status, report["ok"], report["error"]) == (0, True, None), details(report)
    assert (report["ignored"], (tmp_path / "store").exists()) == (["listen", "stores"], False)
    (host,) = report["hosts"]
    assert {"akv-runtime", "nixl", "torch"} <= set(host["versions"])
    assert host["settings"]["slot_bytes"] == 512 << 10

    rows = {
        path: [row for row in report["checks"] if row["path"] == path] for path in host["paths"]
    }
    assert list(rows) == ["shared-slots", "nixl"]
    assert {row["network"] for row in rows["shared-slots"]} == {"local"}
    assert not {row["network"] for row in rows["nixl"]} & {"local", "none"}
    for path, modes in ("shared-slots", ["staged"]), ("nixl", ["in place", "staged"]):
        *checked, small, large = rows[path]
        assert {row["status"] for row in checked} == {"passed"}
        layouts, faults = checked[:4], checked[4:]
        assert {row["detail"].rpartition(", ")[2] for row in layouts} == set(modes)
        assert [(row["check"], row["case"]) for row in faults] == [
            (check, mode) for check in FAULTS for mode in modes
        ]
        assert all(0 < row["figures"]["landed_bytes"] < 4 << 20 for row in faults)
        for rate in small, large:
            assert rate["status"] == "measured"
            assert (
                min(rate["figures"][f"{each}_gbps"] for each in ("akv", "nixl", "contiguous")) > 0
            )


def test_two_hosts_pass_with_a_key_and_the_listener_keeps_its_own_options(qualify, tmp_path):
    generate(key := str(tmp_path / "key"))
    config, address = tmp_path / "akv.toml", free_address()
    config.write_text('transport = "tcp"\nslot_bytes = "256Ki"\nfence_timeout = "50ms"')
    listening = *COMMAND, "--listen", address, "--key", key, "--config", str(config)
    with running(_run_with, {}, *listening) as (listener, output):
        assert address in output.readline()
        status, report = qualify("--connect", address, "--key", key, *BRISK, TRANSPORT="tcp")
        listener.join(60)
        assert (status, listener.exitcode) == (0, 0), report
    assert [host["settings"]["slot_bytes"] for host in report["hosts"]] == [512 << 10, 256 << 10]
    assert {(row["path"], row["network"]) for row in report["checks"]} == {("tcp", "tcp")}
    assert outcomes(report)[4:-2] == [
        (check, mode, "passed") for check in FAULTS for mode in ("in place", "staged")
    ]
    assert all(row["figures"]["nixl_gbps"] > 0 for row in report["checks"][-2:])


def test_an_inlet_that_closing_does_not_revoke_fails_after_the_thaw(qualify):
    lie = {"revocation": "BY_CLOSING"}
    status, report = qualify(
        *BRISK, "--only", "frozen-writer", TRANSPORT="mapping", TRANSPORT_OPTIONS=lie
    )
    assert (status, report["ok"]) == (1, False)
    assert outcomes(report) == [
        ("frozen-writer", each, "failed") for each in ("in place", "staged")
    ]
    for detail, place in zip(details(report), ["pages", "slots"], strict=True):
        assert f"late bytes in the {place}, after the thaw" in detail


def test_the_same_inlet_passes_if_it_admits_that_its_slots_wait_for_the_writer(qualify):
    truth = {"revocation": "WITH_WRITER"}
    only = "--only", "frozen-writer", "--only", "killed-writer"
    status, report = qualify(*BRISK, *only, TRANSPORT="mapping", TRANSPORT_OPTIONS=truth)
    assert outcomes(report) == [(check, "staged", "passed") for check in FAULTS[:2]]
    assert (status, ["slots on the thaw" in each for each in details(report)]) == (0, [True, False])


def test_one_byte_that_lands_after_a_writers_death_fails_the_kill(qualify):
    lie = {"lie": "a byte comes again"}
    status, report = qualify(
        "--only", "killed-writer", TRANSPORT="lying-tcp", TRANSPORT_OPTIONS=lie
    )
    assert (status, {row["status"] for row in report["checks"]}) == (1, {"failed"})
    for detail, place in zip(details(report), ["pages", "slots"], strict=True):
        assert f"1 late byte in the {place}" in detail


def test_an_outlet_that_closing_does_not_revoke_fails_only_with_a_frozen_receiver(qualify):
    lie = {"lie": "outlet stays open"}
    only = "--only", "layouts", "--only", "frozen-receiver"
    status, report = qualify("--watch", "1s", *only, TRANSPORT="narrow", TRANSPORT_OPTIONS=lie)
    assert (status, [row[2] for row in outcomes(report)[:4]]) == (1, ["passed"] * 4)
    assert outcomes(report)[4:] == [
        ("frozen-receiver", mode, "failed") for mode in ("in place", "staged")
    ]
    assert all("from the sender's reused memory" in each for each in details(report)[4:])


def test_memory_that_does_not_come_back_is_a_broken_guarantee(qualify):
    lie = {"lie": "outlet waits for its peer"}
    arguments = "--only", "frozen-receiver", "--release-within", "1s"
    status, report = qualify(*arguments, TRANSPORT="narrow", TRANSPORT_OPTIONS=lie)
    assert (status, {row["status"] for row in report["checks"]}) == (1, {"failed"})
    in_place, staged = details(report)
    assert "the pages did not come back within 1 s" in in_place
    assert "did not come back within 1 s" in staged


def test_wrong_bytes_fail_the_layouts_that_have_them(qualify):
    lie = {"lie": "ranges are mixed up"}  # a slot is one range, so it is not affected
    status, report = qualify("--only", "layouts", TRANSPORT="lying-tcp", TRANSPORT_OPTIONS=lie)
    assert status == 1
    assert [row[2] for row in outcomes(report)[:3]] == ["failed", "failed", "passed"]
    assert "bytes are wrong" in details(report)[0]


def test_a_fall_back_to_tcp_is_a_warning_and_a_missing_baseline_is_no_failure(qualify):
    truth = {"lie": "none, but it has fallen back"}
    status, report = qualify("--only", "rate", TRANSPORT="lying-tcp", TRANSPORT_OPTIONS=truth)
    (warning,), (row, _) = report["warnings"], report["checks"]
    assert "RDMA has NOT been qualified: its card is unplugged" in warning
    assert (status, row["status"], row["lanes"]) == (0, "measured", ["tcp/eth9"])
    assert "bare NIXL is left out: the lying-tcp transport does not use NIXL" in row["detail"]


def test_a_request_with_no_halfway_is_inconclusive_and_not_passed(qualify):
    slots = {"SLOT_BYTES": "16Mi", "STAGING_BYTES": "0"}
    status, report = qualify(*BRISK, "--only", "killed-writer", TRANSPORT="tcp", **slots)
    assert (status, report["ok"], report["checks"][0]["status"]) == (2, False, "inconclusive")
    assert "raise --mib" in details(report)[0]


@pytest.mark.parametrize(
    ("arguments", "variables", "complaint"),
    [
        ("--listen 0.0.0.0:5700", {}, "--insecure"),
        ("--connect 127.0.0.1", {}, "127.0.0.1"),
        ("--address 0.0.0.0", {}, "one of this host's IP addresses"),
        ("--address somewhere", {}, "one of this host's IP addresses"),
        ("--config nowhere.toml", {}, "nowhere.toml"),
        ("", {"SLOT_BYTE": "1Mi"}, "did you mean 'slot_bytes'"),
        ("", {"TRANSPORT": "pigeon"}, "no transport is named 'pigeon'"),
        ("", {"TRANSPORT_OPTIONS": {"colour": "red"}}, "colour"),
        ("--device cuda:99", {}, "GPU"),
        ("--path shared-slots", {"STAGING_BYTES": "0"}, "no path 'shared-slots' on this host"),
    ],
)
def test_what_cannot_work_is_refused_before_any_check(
    qualify, capsys, arguments, variables, complaint
):
    if arguments.startswith("--listen"):
        status, said = main(["qualify", *arguments.split()]), capsys.readouterr().err
    else:
        status, said = qualify(*arguments.split(), **variables)
    assert (status, complaint in said, "Traceback" in said) == (2, True, False), said


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--mib 3", "from 4 to 4096"),
        ("--device gpu", "cpu, cuda or cuda:N"),
        ("--only everything", "invalid choice"),
        ("--timeout 0", "above 0"),
        ("--key key", "go with --listen or --connect"),
        ("--connect=", "need an address"),
        ("--connect 127.0.0.1:1 --key key --insecure", "contradict"),
        ("--connect 127.0.0.1:1 --address 127.0.0.1", "--address is for one host"),
        ("--listen 127.0.0.1:0 --mib 8", "--mib goes with --connect"),
    ],
)
def test_a_bad_argument_is_named(capsys, arguments, complaint):
    with pytest.raises(SystemExit) as exited:
        main(["qualify", *arguments.split()])
    assert (exited.value.code, complaint in capsys.readouterr().err) == (2, True)


async def test_a_listener_makes_only_the_calls_of_a_qualification_for_one_host(
    qualify, monkeypatch
):

    monkeypatch.setenv("AKV_TRANSPORT", "tcp")
    meeting = hosts.Rendezvous(free_address(), None, False)
    listening = asyncio.create_task(command.listen(meeting, None, "cpu", Limits(60, 60, 1)))
    try:
        with pytest.raises(ChildError, match="it runs `akv qualify`"):
            await hosts.connect("bench", meeting, 60).__aenter__()
        async with hosts.connect("qualify", meeting, 60) as (remote, _):
            with pytest.raises(ChildError, match="serving another host"):
                await hosts.connect("qualify", meeting, 60).__aenter__()
            with pytest.raises(ChildError, match="--timeout"):
                await remote.call("renew", mib=4, limits=[61, 60, 1])
            with pytest.raises(ChildError, match="4 to 4096 MiB"):
                await remote.call("renew", mib=1 << 20, limits=[60, 60, 1])
            await remote.call("renew", mib=4, limits=[60, 60, 1])
            for call in "freeze", "die", "configure", "allocate", "write_bare", "__init__":
                with pytest.raises(ChildError, match="not a call of a qualification"):
                    await remote.call("keeper", call=call, arguments={})
            with pytest.raises(ChildError, match="transport_options"):
                await remote.call("keeper", call="open", arguments={"transport_options": {}})
            assert await remote.call("keeper", call="blank", arguments={}) is None
            await remote.call("verdict", status=1)
        assert await listening == 1
    finally:
        listening.cancel()
        await asyncio.gather(listening, return_exceptions=True)


async def test_a_listener_does_not_succeed_if_the_other_host_leaves_early(qualify, monkeypatch):
    monkeypatch.setenv("AKV_TRANSPORT", "tcp")
    meeting = hosts.Rendezvous(free_address(), None, False)
    listening = asyncio.create_task(command.listen(meeting, None, "cpu", Limits(60, 60, 1)))
    async with hosts.connect("qualify", meeting, 60):
        pass
    with pytest.raises(ChildError, match="has left before the end"):
        await listening


def test_a_rate_that_akv_cannot_finish_is_no_pass(qualify, monkeypatch):
    async def dies(_):
        raise ChildError("the keeper process exited")

    monkeypatch.setattr(transfers, "rate", dies)
    status, report = qualify("--only", "rate", TRANSPORT="tcp")
    assert (status, {row["status"] for row in report["checks"]}) == (2, {"inconclusive"})


def test_the_other_device_is_the_keepers_alone(qualify, monkeypatch):
    start, devices = LocalWorker.start, {}

    async def on_the_host(name, setup, *arguments):
        devices[name] = setup.device
        return await start(name, setup._replace(device="cpu"), *arguments)

    monkeypatch.setattr(LocalWorker, "start", on_the_host)
    arguments = "--device", "cuda:0", "--other-device", "cuda:1", "--only", "layouts"
    assert qualify(*arguments, TRANSPORT="tcp")[0] == 0
    assert (devices["victim"], devices["keeper"]) == ("cuda:0", "cuda:1")


def test_a_frozen_worker_dies_with_the_command():
    """The command is killed, so it can tidy nothing up itself. It waits here for a release."""
    variables = {"AKV_TRANSPORT": "nixl", "AKV_SLOT_BYTES": "512Ki", "AKV_FENCE_TIMEOUT": "100s"}
    arguments = *COMMAND, "--mib", "4", "--only", "frozen-writer", "--path", "nixl"
    with running(_run_with, variables, *arguments) as (process, _):
        family = _family_once_one_is_frozen(psutil.Process(process.pid))
        try:
            os.kill(process.pid, signal.SIGKILL)
            for member in family:
                _wait_for_exit(member)
        finally:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def _run_with(variables, *arguments):
    os.environ.update(variables)
    start_as_a_copy()
    run_script(*arguments)


def _family_once_one_is_frozen(parent):
    while parent.status() != psutil.STATUS_ZOMBIE:
        with suppress(psutil.NoSuchProcess):
            family = parent.children(recursive=True)
            if any(each.status() == psutil.STATUS_STOPPED for each in family):
                return family
        time.sleep(0.1)
    raise AssertionError("the command ended before it froze a worker")


def _wait_for_exit(process):
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, f"{process} has outlived the command"
            time.sleep(0.01)
