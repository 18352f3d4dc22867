import asyncio
import subprocess
import sys

import pytest
import structlog

import akv
from tests.support.workers import name_of, round_trip

HOST = """
import asyncio, logging, sys, structlog, torch
logging.basicConfig(filename=sys.argv[1], filemode="w", level=logging.DEBUG)
root = logging.getLogger()
def state():
    return list(root.handlers), root.level, logging.raiseExceptions, structlog.is_configured()
before = state()

import akv
async def main():
    cache = akv.Cache.from_tensors([torch.zeros(4, 4, 8)], "page token dim")
    async with akv.Runtime(cache, akv.Scope(model="m", revision="r")) as runtime:
        ticket = akv.Ticket("line\\nbreak", source=runtime.endpoint, tokens=4)
        await asyncio.gather(runtime.send(ticket, [0]), runtime.receive(ticket, [1]))
asyncio.run(main())

assert state() == before
assert not logging.getLogger("nixl").handlers and not logging.getLogger("akv").handlers
logging.info("the host's handler still works")
"""


@pytest.fixture
def events():
    with structlog.testing.capture_logs() as events:
        yield events
    structlog.reset_defaults()


async def test_events_carry_request_attempt_and_peer(events, prefill, decode):
    ticket = prefill.ticket(attempt=3)
    await asyncio.gather(prefill.send(ticket), decode.receive(ticket))
    seen = {
        (e["event"], e["kind"], e["request"], e["attempt"], e["peer"])
        for e in events
        if "kind" in e
    }
    for event in "transfer_succeeded", "transfer_released":
        assert (event, "send", "req", 3, decode.runtime.endpoint) in seen
        assert (event, "receive", "req", 3, prefill.runtime.endpoint) in seen


async def test_each_side_logs_the_path_that_it_connects_over(events, pair, path):
    prefill, decode = await pair(path)
    await round_trip(decode, prefill)
    assert {(e["peer"], e["path"]) for e in events if e["event"] == "peer_connected"} == {
        (worker.runtime.endpoint, name_of(path)) for worker in (prefill, decode)
    }


async def test_memory_that_stays_held_is_a_warning(events, pair, gate):
    prefill, decode = await pair("tcp")
    ticket = prefill.ticket()
    gate.shut()
    send, _ = prefill.send(ticket), decode.receive(ticket)
    await gate.reached.wait()
    send.cancel()
    with pytest.raises(akv.TicketExpiredError):
        await prefill.send(prefill.ticket("clock"), claim_timeout=1.1)
    warning = next(event for event in events if event["event"] == "memory_held")
    assert (warning["log_level"], warning["request"]) == ("warning", "req")
    assert warning["peer"] == decode.runtime.endpoint


def test_the_hosts_logging_and_standard_output_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("UCX_LOG_FILE", raising=False)
    monkeypatch.setenv("UCX_LOG_LEVEL", "info")
    log = tmp_path / "host.log"
    done = subprocess.run([sys.executable, "-c", HOST, log], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "UCX" in done.stderr
    assert "request='line\\nbreak' attempt=0" in log.read_text()
    assert "still works" in log.read_text()


@pytest.fixture
def host_structlog(caplog):
    """A common set-up: context variables are merged, and fields become a record's attributes."""
    processors = [structlog.contextvars.merge_contextvars, structlog.stdlib.render_to_log_kwargs]
    structlog.configure(processors, logger_factory=structlog.stdlib.LoggerFactory())
    caplog.set_level("DEBUG", "akv")
    yield processors
    structlog.reset_defaults()


async def test_events_fit_the_standard_library_and_keep_no_callers_variables(
    host_structlog, prefill, decode, caplog
):
    with structlog.contextvars.bound_contextvars(user="first"):
        await decode.runtime.decline(prefill.ticket("first"))
    await asyncio.gather(prefill.send(prefill.ticket()), decode.receive(prefill.ticket()))
    prefill.send(prefill.ticket("cancelled")).cancel()
    records = [r for r in caplog.records if getattr(r, "request", "first") != "first"]
    assert {"transfer_succeeded", "transfer_failed"} <= {record.msg for record in records}
    assert not any(hasattr(record, "user") for record in records)


async def test_a_faulty_processor_stops_nothing(host_structlog, prefill, decode, caplog):
    host_structlog.insert(0, lambda *_: 1 / 0)
    await asyncio.gather(prefill.send(prefill.ticket()), decode.receive(prefill.ticket()))
    assert "ZeroDivisionError" in caplog.text
