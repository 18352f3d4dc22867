"""An agent's thread tells traffic from jitter by what its polls cost."""

import itertools
import time
from types import SimpleNamespace

import pytest

from akv_nixl import worker

EMPTY, JITTER, INTERRUPT, TRAFFIC = 4e-6, 40e-6, 150e-6, 1e-3
ENDLESS = 10_000


@pytest.mark.parametrize(
    ("costs", "naps"),
    [
        ([JITTER, EMPTY], True),
        ([INTERRUPT, *[EMPTY] * 500], True),
        ([TRAFFIC, *[EMPTY] * 500], False),
    ],
    ids=["jitter", "interrupts", "traffic"],
)
async def test_only_traffic_keeps_it_from_napping(monkeypatch, costs, naps):
    script, clock = [], SimpleNamespace(used=0.0, monotonic=time.monotonic)
    clock.thread_time = lambda: clock.used
    monkeypatch.setattr(worker, "time", clock)

    def poll():
        clock.used += script.pop() if script else 0
        return len(script) > 0

    def burst():
        script.extend(
            reversed([EMPTY, TRAFFIC, *itertools.islice(itertools.cycle(costs), ENDLESS)])
        )
        return thread._progress()

    thread = worker.Worker("test", poll)
    assert (await thread.call(burst) >= 0) == naps
    thread.stop()
