"""Which new listeners an agent takes for its own."""

import socket
import uuid
from contextlib import ExitStack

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
