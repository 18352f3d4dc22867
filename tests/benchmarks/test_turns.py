"""The measurement of the loop's turns, on small loads. Its figures are not judged here."""

import time

import pytest

from benchmarks import turns

pytestmark = pytest.mark.host_only


async def test_each_load_runs_and_is_measured():
    figures = await turns.measure(divisor=128)
    assert len(figures) == 11
    assert min(figures.values()) > 0


async def test_a_long_turn_is_seen():
    async with turns.watched(figures := {}, "spinning"):
        end = time.thread_time() + 0.03
        while time.thread_time() < end:
            pass
    assert figures["spinning"] >= 30
