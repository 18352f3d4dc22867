"""The threads of the stores' copies, when no more can be started."""

import threading
from unittest import mock

import pytest

from akv.copy.executor import DaemonExecutor


def no_threads():
    return mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("no thread"))


def test_with_no_thread_at_all_a_call_raises_and_queues_nothing_and_the_next_works():
    ran = []
    with DaemonExecutor(2, "akv-test") as threads:
        with no_threads(), pytest.raises(RuntimeError, match="no thread"):
            threads.submit(lambda: ran.append("refused"))
        threads.submit(lambda: ran.append("next")).result()
    assert ran == ["next"]


def test_work_waits_for_a_busy_thread_and_the_pool_grows_once_it_can():
    go, both = threading.Event(), threading.Barrier(2)
    with DaemonExecutor(2, "akv-test") as threads:
        threads.submit(go.wait)
        with no_threads():
            waiting = [threads.submit(lambda: 7) for _ in range(3)]
        go.set()
        assert [each.result() for each in waiting] == [7] * 3
        together = [threads.submit(both.wait) for _ in range(2)]
        assert {each.result() for each in together} == {0, 1}
