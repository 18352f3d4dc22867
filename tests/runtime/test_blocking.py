"""The runtime and the lookup for code that has no loop."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import akv
from akv.cache.device import StreamMark
from akv.runtime import blocking
from tests.support.caches import SCOPE, Kv


@contextmanager
def started(kv, **options):
    with akv.BlockingRuntime(kv.cache, SCOPE, transport="tcp", **options) as runtime:
        yield runtime


def test_pages_move_with_no_loop_in_the_caller():
    source, destination, threads = Kv(), Kv(), set(threading.enumerate())
    source.fill([3, 4], 12)
    with started(source) as prefill, started(destination) as decode:
        ticket = akv.Ticket("r", source=prefill.sources, tokens=12)
        send = prefill.send(ticket, [3, 4], aux=7)
        assert decode.expect(ticket).wait(30)
        assert (send.done(), send.is_released(), send.wait(0)) == (False, False, False)
        receive = decode.receive(ticket, [9, 1])
        assert receive.wait(30)
        assert send.wait(30)
        assert prefill.statistics().transfers == {"send": {"ok": 1}}
    assert receive.result().aux == 7
    assert destination.holds([9, 1], 12)
    assert not [t for t in set(threading.enumerate()) - threads if "portal" in t.name]


def test_polling_does_not_wait_for_the_runtimes_thread():
    entered, leave = threading.Event(), threading.Event()
    with started(Kv()) as runtime, ThreadPoolExecutor() as pool:
        send = runtime.send(akv.Ticket("r", source=runtime.sources, tokens=1), [0])
        stall = pool.submit(runtime.call, lambda _: (entered.set(), leave.wait(10)))
        entered.wait()
        assert (send.done(), send.is_released()) == (False, False)
        leave.set()
        assert stall.result() == (None, True)
        send.cancel()
        assert send.is_released()
        with pytest.raises(akv.TransferCancelledError):
            send.result()


def test_a_decline_ends_the_send():
    with started(Kv()) as prefill, started(Kv()) as decode:
        ticket = akv.Ticket("r", source=prefill.sources, tokens=1)
        send = prefill.send(ticket, [0])
        decode.decline(ticket)
        assert send.wait(30)
        with pytest.raises(akv.DeclinedError):
            send.result()


def test_mistakes_raise_in_the_caller():
    runtime = akv.BlockingRuntime(Kv().cache, SCOPE, transport="tcp")
    with pytest.raises(akv.ClosedError):
        runtime.call(akv.Runtime.held)
    with runtime:
        ticket = akv.Ticket("r", source=runtime.sources, tokens=1)
        with pytest.raises(akv.PageError):
            runtime.send(ticket, [1000])
        address = runtime.call(lambda runtime: runtime.address)
        with pytest.raises(akv.AddressError), started(Kv(), listen=address):
            pass
    with pytest.raises(akv.ClosedError):
        runtime.send(ticket, [0])


def test_an_error_in_the_body_closes_the_runtime_and_comes_out_unchanged():
    kv, sends = Kv(), []

    def fail():
        with started(kv) as runtime:
            sends.append(runtime.send(akv.Ticket("r", source=runtime.sources, tokens=1), [0]))
            raise KeyError("ours")

    with pytest.raises(KeyError, match="ours"):
        fail()
    assert sends[0].is_released()
    assert kv.cache.leased_pages == 0


def test_a_call_runs_under_the_callers_cuda_stream(monkeypatch):
    """With stand-ins for CUDA's streams, which are per thread."""
    current = threading.local()

    @contextmanager
    def stream(chosen):
        current.stream = chosen
        yield
        del current.stream

    with started(Kv()) as runtime:
        monkeypatch.setattr(runtime, "_device", torch.device("cuda"))
        monkeypatch.setattr(torch.cuda, "stream", stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: vars(current).get("stream"))
        with stream("the engine's"):
            seen = runtime.call(lambda _: (threading.get_ident(), torch.cuda.current_stream(0)))
    assert seen[0] != threading.get_ident()
    assert seen[1] == "the engine's"


def test_a_lookup_with_no_cache_offers_what_a_fetch_brings(tmp_path):
    source, destination, prompt = Kv(), Kv(), akv.Prompt(range(30))
    source.fill([0, 1, 2, 3], 30)
    with started(source, stores=[tmp_path]) as writer:
        catalog = writer.call(lambda runtime: runtime.catalog)
        with akv.PrefixLookup(catalog, [tmp_path]) as lookup:
            assert lookup.submit(prompt).result(30) == 0
            assert writer.publish(prompt, [0, 1, 2, 3]).wait(30)
            assert lookup.submit(prompt).result(30) == 24
            assert lookup.submit(prompt, tokens=23).result(30) == 16
            assert lookup.submit(akv.Prompt(range(30), salt="other")).result(30) == 0
            with pytest.raises(akv.ConfigError):
                lookup.submit(prompt, tokens=31)
    with pytest.raises(akv.ClosedError):
        lookup.submit(prompt)
    with started(destination, stores=[tmp_path]) as reader:
        assert reader.run(lambda runtime: runtime.lookup(prompt)) == 24
        assert reader.fetch(prompt, [5, 6, 7]).wait(30)
    assert destination.holds([5, 6, 7], 24)


def test_a_lookup_refuses_bad_arguments(tmp_path):
    with started(Kv(), stores=[tmp_path / "store"]) as runtime:
        catalog = runtime.call(lambda runtime: runtime.catalog)
    (tmp_path / "file").touch()
    for arguments in (b"no", []), (None, []), (catalog, ["no://"]), (catalog, [tmp_path / "file"]):
        with pytest.raises(akv.ConfigError), akv.PrefixLookup(*arguments):
            pass


def test_a_coroutine_starts_after_the_work_that_its_caller_has_queued(monkeypatch):
    markers, over = [], threading.Event()

    def mark(_):
        markers.append(threading.current_thread())
        return StreamMark("a stream", fired=over.is_set, wait=over.set)

    async def is_over(_):
        return over.is_set()

    monkeypatch.setattr(blocking, "mark", mark)
    with started(Kv()) as runtime:
        assert runtime.run(is_over)
    assert markers == [threading.current_thread()]
