"""Which new listeners an agent takes for its own, and how it waits for them to accept."""

import select
import socket
import threading
import uuid
from contextlib import ExitStack

import pytest

from akv_nixl.listeners import Listeners


def test_listeners_that_others_open_while_an_agent_starts_are_left_alone():
    with ExitStack() as stack:
        opened = []

        def start_ucx():
            for address, family in [
                (("127.0.0.1", 0), socket.AF_INET),
                (("127.0.0.2", 0), socket.AF_INET),
                (f"\0akv-{uuid.uuid4().hex}", socket.AF_UNIX),
            ]:
                opened.append(stack.enter_context(socket.create_server(address, family=family)))
            ports = b"".join(each.getsockname()[1].to_bytes(2, "big") for each in opened[:2])
            return ports + b"\0akv", ["127.0.0.1"]

        listeners = Listeners()
        listeners.open(start_ucx)
        resets = [any(each.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8)) for each in opened]
        assert (listeners.prune(), resets) == (1, [True, False, False])


@pytest.mark.parametrize("accepts", [True, False], ids=["late", "never"])
def test_an_agent_waits_a_while_for_its_connection_to_itself_to_be_accepted(monkeypatch, accepts):
    monkeypatch.setattr("akv_nixl.listeners._ACCEPT_WITHIN", 60 if accepts else 0.01)
    with socket.socket() as listener, socket.socket() as own:
        late = threading.Timer(0.05, lambda: accepts and listener.accept()[0].close())

        def start_ucx():
            listener.bind(("127.0.0.1", 0))
            listener.listen()
            own.connect(listener.getsockname())
            late.start()
            return listener.getsockname()[1].to_bytes(2, "big"), ["127.0.0.1"]

        Listeners().open(start_ucx)
        (waiting := select.poll()).register(listener, select.POLLIN)
        accepted = not waiting.poll(0 if accepts else 60_000)
        late.join()
    assert accepted == accepts
