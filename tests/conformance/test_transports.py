"""Every path that ships meets the contract, and the suite catches one that does not."""

import inspect
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from typing import ClassVar

import pytest

from akv.conformance import TransportSuite
from akv.conformance.child import PeerProcess
from akv.conformance.rig import Rig
from tests.chaos.processes import run_once
from tests.support import liars


@pytest.fixture(scope="module")
def one_child():
    child = PeerProcess()
    yield child
    child.end()


class Suite(TransportSuite):
    @pytest.fixture
    def child(self, one_child):
        return one_child


class TestTcp(Suite):
    transport = "tcp"


class TestNixl(Suite):
    transport = "nixl"


class TestSharedSlots(Suite):
    transport = "tests.support.slot_transport:create"
    host = None


class TestNixlWhereTheWriterMapsTheReceiver(Suite):
    """The classes of the "cuda-ipc" path, with the same revocation, on host memory."""

    transport = "tests.support.liars:mapping"
    options: ClassVar = {"revocation": "WITH_WRITER"}


@contextmanager
def rigged(transport, patience=TransportSuite.patience, **options):
    fields = {"transport": f"tests.support.liars:{transport}", "options": options}
    # A fault must show even on a busy machine, so the suite watches for longer.
    suite = type("Suite", (TransportSuite,), fields | {"patience": patience, "quiet": 1.0})()
    rig = Rig(suite.subject, suite.subject.create().paths[0].name)
    try:
        with rig:
            yield suite, rig
    finally:
        liars.tidy()  # while the rig still has its memory


def run(suite, rig, name, child=None):
    [test] = [getattr(suite, each) for each in dir(suite) if each.startswith(f"test_{name}")]
    arguments = {"rig": rig, "child": child, "used": True}
    test(*(arguments[each] for each in inspect.signature(test).parameters))


@pytest.mark.parametrize(
    ("lie", "test", "complaint"),
    [
        ("done is early", "a_write_that_is_done", "done before its source had been read"),
        ("done needs no answer", "a_write_that_is_done", "done before it was visible"),
        ("done needs no answer", "a_probe_of_a_closed_inlet", "still leads somewhere"),
        ("ranges are mixed up", "scattered_blocks", "did not land as it was asked to"),
        ("probe writes", "the_probe_needs_no_region", "the probe wrote"),
        ("signal is early", "signals_follow", "a signal came before its bytes"),
        ("newest goes first", "signals_follow", "out of order"),
        ("places are kept", "a_reader_stores_only", "where an earlier poll was told"),
        ("inlet stays open", "a_write_under_way", r"landed after Inlet\.close"),
        ("inlet stays open", "an_old_connection", r"landed after Inlet\.close"),
        ("inlet stays open", "an_inlet_closes_while", "a thawed writer's bytes landed"),
        ("outlet stays open", "the_source_is_not_read", r"source after Outlet\.close"),
        ("outlet stays open", "an_outlet_closes_while", r"source after Outlet\.close"),
    ],
)
def test_the_suite_catches_a_planted_fault(lie, test, complaint, one_child):
    with rigged("tcp", lie=lie) as (suite, rig), pytest.raises(AssertionError, match=complaint):
        run(suite, rig, test, one_child)


def test_the_suite_catches_a_path_that_claims_too_easy_a_revocation(one_child):
    caught = pytest.raises(AssertionError, match="a thawed writer's bytes landed")
    with rigged("mapping", revocation="BY_CLOSING") as (suite, rig), caught:
        run(suite, rig, "an_inlet_closes_while", one_child)


@pytest.mark.parametrize(
    ("lie", "test", "complaint"),
    [
        ("outlet waits for its peer", "the_source_is_not_read", r"waited 2 s for Outlet\.close"),
        ("never idle", "an_idle_path", "waited 2 s for progress to return inf"),
        ("descriptor leaks", "no_thread_or_descriptor", rf"(?s)outlived.*{os.devnull}"),
    ],
)
def test_the_suite_names_what_never_ends(lie, test, complaint):
    with rigged("tcp", 2, lie=lie) as (suite, rig), pytest.raises(AssertionError, match=complaint):
        run(suite, rig, test)


def test_the_suite_runs_with_no_configuration_and_no_plug_in(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import sys, akv\n"
        "assert 'akv.conformance' not in sys.modules\n"
        "import akv.conformance\n"
        "class TestMine(akv.conformance.TransportSuite):\n"
        "    transport = 'tcp'\n"
    )
    command = [sys.executable, "-m", "pytest", "-k", "the_probe_"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stdout
    assert "1 passed" in result.stdout


def close_after_failed_posts():
    for _ in range(20):  # on a busy machine, about one in ten leaves copies queued
        with Rig(TestNixlWhereTheWriterMapsTheReceiver().subject, "cma") as rig:
            link = rig.link()
            rig.write(link, write := link.outlet.arena.scattered(4))
            rig.close(link.inlet)
            time.sleep(0.05)
            for _ in range(2):
                rig.start(link, write)
                link.outlet.step()


def test_nixl_survives_closing_an_outlet_whose_post_into_mapped_memory_failed():
    run_once(f"{__name__}:close_after_failed_posts")  # UCX would abort the process
