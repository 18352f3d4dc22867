"""A `MemoryError` anywhere in a copy engine costs at most the requests that it was serving."""

import asyncio
import inspect
import os
import threading

import pytest

import akv
from akv.copy import shared_slots
from akv.copy.host import HostCopier
from akv.copy.receiver import ReceiveEngine
from akv.copy.sender import SendEngine
from akv.copy.sockets import FramedSocket, Poller
from akv.planning.description import Copy
from akv.protocol.receiver import sessions
from akv_nixl.inlet import NixlInlet, NixlReader
from akv_nixl.outlet import NixlOutlet, NixlWriter
from akv_tcp.inlet import TcpInlet
from akv_tcp.outlet import TcpOutlet
from tests.support.shortage import outcome_of
from tests.support.workers import until

pytestmark = pytest.mark.host_only

SMALL, LARGE = 16, 400  # tokens
OF_THE_PATH = {
    "local": [shared_slots.SharedInlet, shared_slots.SharedOutlet, SendEngine, ReceiveEngine],
    "tcp": [NixlInlet, NixlReader, NixlOutlet, NixlWriter],
    "plain": [TcpInlet, TcpOutlet, SendEngine, ReceiveEngine, Poller, HostCopier],
}
ON_EVERY_PATH = [
    *[(engine, "run_orders") for engine in (SendEngine, ReceiveEngine)],
    *[(FramedSocket, name) for name in ("receive", "send", "flush")],
    *[(Copy, name) for name in ("packed", "between")],
]
ON_THE_LOOP = {"post"}  # which only appends to a queue


def methods_of(kind):
    names = (name for name, each in vars(kind).items() if inspect.isfunction(each))
    return [(kind, name) for name in names if name not in ON_THE_LOOP]


def fail_once(patch, kind, name):
    """Return a lock that is held once the method has raised."""
    inner, failed = getattr(kind, name), threading.Lock()

    def method(*arguments, **options):
        if failed.acquire(blocking=False):
            raise MemoryError
        return inner(*arguments, **options)

    patch.setattr(kind, name, method)
    return failed


async def move(prefill, decode, key, tokens):
    """Return the errors of a request, once both sides have released its pages."""
    ticket, salt = prefill.ticket(key, tokens), hash(key) % 1000
    transfers = prefill.send(ticket, salt=salt), decode.receive(ticket)
    errors = [error for error in await asyncio.gather(*map(outcome_of, transfers)) if error]
    assert errors or decode.holds(ticket, salt=salt)
    return errors


async def test_each_call_of_a_copy_engine_may_run_out_of_memory(pair, path, gate, monkeypatch):
    monkeypatch.setattr(sessions, "_PAUSE", 0.005)
    quick = {"fence_timeout": 0.02, "rotation_timeout": 0.02, "slot_bytes": 1 << 16}
    workers = await pair(path, uses=["shared-slots", "nixl", "tcp"], **quick)
    assert not await move(*workers, "first", SMALL)
    methods = [each for kind in OF_THE_PATH[path] for each in methods_of(kind)]
    hit = set()
    for kind, name in dict.fromkeys(methods + ON_EVERY_PATH):
        key = f"{kind.__name__}.{name}"
        with monkeypatch.context() as patch:
            failed = fail_once(patch, kind, name)
            gate.cut()  # so that it connects again, too
            errors = await move(*workers, f"{key} small", SMALL)
            errors += await move(*workers, f"{key} large", LARGE)
        hit |= {key} if failed.locked() else set()
        assert all(isinstance(error, akv.TransportError) for error in errors), key
        assert not await move(*workers, f"{key} next", SMALL), key
        await until(lambda: not any(each.leased or each.runtime.held() for each in workers))
    assert hit >= {"SendEngine.run_orders", "ReceiveEngine.run_orders", "Copy.packed"}
    assert len(hit) > len(methods) / 2


@pytest.mark.parametrize(("policy", "taken"), [("0", False), ("2", True)])
def test_shared_slots_are_taken_at_once_where_a_first_touch_could_be_refused(
    monkeypatch, tmp_path, policy, taken
):
    (file := tmp_path / "overcommit_memory").write_text(f"{policy}\n")
    monkeypatch.setattr(shared_slots, "_OVERCOMMIT", file)
    inlet = shared_slots.SharedInlet(size := 1 << 20)
    assert (os.fstat(inlet._descriptor).st_blocks * 512 >= size) == taken
    inlet.close()
