"""Copy threads poll only while a write is under way, and ever less while none finishes."""

import asyncio
import math
from types import SimpleNamespace

from akv.copy.receiver import ReceiveEngine
from akv.copy.sender import SendEngine
from akv_nixl import polling
from tests.support.workers import pause


def test_an_agent_spins_only_just_after_a_sign_of_life(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: clock.now))
    interval, pauses = polling.PollInterval(), []
    interval.reset()
    for quiet in 0, 0.0001, 0.001, 0.01, 1, 3600:
        clock.now = 100 + quiet
        pauses.append(interval.pause(busy=True))
        assert pauses[-1] <= quiet / 2

    assert pauses[0] == pauses[1] == 0 < pauses[2] < pauses[3] < pauses[4] == pauses[5] < 0.1
    assert interval.pause(busy=False) == math.inf
    interval.reset()
    assert interval.pause(busy=True) == 0


def test_a_reader_is_asked_to_poll_for_rdma_only_after_a_stall(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: clock.now))
    over_tcp, over_rdma = (
        polling.ReaderPolling(one_sided=False),
        polling.ReaderPolling(one_sided=True),
    )

    def needed_after(idle, waiting):
        clock.now += idle
        over_rdma.moved()
        clock.now += waiting
        return over_rdma.needed()

    assert over_tcp.needed()
    assert not any(needed_after(0, 0.04) for _ in range(10))
    assert [needed_after(0, 0.06), needed_after(0.9, 0), needed_after(0.2, 0)] == [
        True,
        True,
        False,
    ]
    assert [needed_after(0, 0.06), needed_after(1.9, 0), needed_after(0.2, 0)] == [
        True,
        True,
        False,
    ]
    assert [needed_after(400, 0.06), needed_after(1.1, 0)] == [True, False]


async def test_the_copy_engines_of_idle_peers_run_no_rounds(pair, path, monkeypatch):
    rounds = []
    for engine in SendEngine, ReceiveEngine:

        def advance(self, *arguments, inner=engine.advance):
            rounds.append(self)
            return inner(self, *arguments)

        monkeypatch.setattr(engine, "advance", advance)
    prefill, decode = await pair(path, {"dim": 256})
    ticket = prefill.ticket(tokens=400)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    assert len(set(rounds)) == 2

    while rounds:  # the last signals may still be on their way. The test's timeout bounds this.
        rounds.clear()
        await pause()
    decode.assert_uses(path)
