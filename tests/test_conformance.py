"""Every transport that ships meets the contract, and the suite catches one that does not."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from typing import ClassVar

import pytest

from akv.conformance import TransportSuite
from akv.conformance.child import Child
from akv.conformance.rig import Rig
from tests.chaos.processes import run_once
from tests.support import liars


class TestTcp(TransportSuite):
    transport = "tcp"


class TestNixl(TransportSuite):
    transport = "nixl"


class TestNixlOverTcp(TransportSuite):
    transport = "nixl"
    options: ClassVar = {"engine_config": "TLS=tcp"}


def suite_for(lie, patience=TransportSuite.patience):
    fields = {"transport": "tests.support.liars:Liar", "options": {"lie": lie}}
    # A fault must show even on a busy machine, so the suite watches for longer.
    return type("Suite", (TransportSuite,), fields | {"patience": patience, "quiet": 1.0})()


@pytest.fixture
def child():
    child = Child()
    yield child
    child.end()


@pytest.mark.parametrize(
    ("lie", "test", "complaint"),
    [
        ("done is early", "test_done_means_visible", r"done\(\) returned before"),
        ("ranges are dropped", "test_scattered_ranges_land_and_nothing_else_changes", "not land"),
        ("probe writes", "test_the_probe_touches_no_region", "the probe wrote"),
        ("inlet stays open", "test_connecting_to_a_closed_inlet_never_succeeds", "still leads"),
    ],
)
async def test_the_suite_catches_a_planted_fault(lie, test, complaint):
    with pytest.raises(AssertionError, match=complaint):
        await getattr(suite_for(lie), test)()


async def test_the_suite_catches_an_inlet_that_does_not_revoke(child):
    suite = suite_for("inlet stays open")
    with pytest.raises(AssertionError, match=r"landed after Inlet\.close"):
        await suite.test_an_old_connection_reaches_no_closed_or_later_inlet(used=True)
    with pytest.raises(AssertionError, match="a thawed writer's bytes landed"):
        await suite.test_an_inlet_closes_while_its_writer_is_frozen(child)


async def test_the_suite_catches_an_outlet_that_does_not_revoke(child):
    with pytest.raises(AssertionError, match=r"read from the source after Outlet\.close"):
        await suite_for("outlet stays open").test_an_outlet_closes_while_its_receiver_is_frozen(
            child
        )


async def test_the_suite_names_a_call_that_hangs():
    with pytest.raises(AssertionError, match=r"waited 1 s for Outlet\.close"):
        await suite_for("outlet waits for its peer", 1).test_the_probe_touches_no_region()


async def test_the_suite_names_what_has_leaked():
    try:
        with pytest.raises(AssertionError, match=rf"(?s)outlived.*{os.devnull}"):
            await suite_for("descriptor leaks", 2).test_no_thread_descriptor_or_task_is_left()
    finally:
        while liars.leaked:
            os.close(liars.leaked.pop())


def test_the_suite_runs_in_strict_mode_with_no_configuration(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import sys, akv\n"
        "assert 'akv.conformance' not in sys.modules\n"
        "import akv.conformance\n"
        "class TestMine(akv.conformance.TransportSuite):\n"
        "    transport = 'tcp'\n"
    )
    command = [sys.executable, "-m", "pytest", "--asyncio-mode=strict", "-k", "probe_"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout
    assert "1 passed" in result.stdout


def close_after_failed_posts():
    async def main():
        for _ in range(20):  # on a busy machine, about one in ten leaves copies queued
            async with Rig(TestNixl()._subject) as rig:
                sender, receiver = await rig.pair()
                link, write = await rig.link(sender, receiver), sender.arena.scattered(30)
                await rig.write(link, write)
                await rig.close_inlet(link.door)
                await asyncio.sleep(0.05)
                with suppress(Exception):
                    for _ in range(2):
                        await link.send(next(rig.grants), write)

    asyncio.run(main())


def test_nixl_survives_closing_an_outlet_whose_same_host_post_failed():
    run_once(f"{__name__}:close_after_failed_posts")  # UCX would abort the process
