"""Ports that stay free until they are bound, and that a new agent can take from an old one."""

import itertools
import os
import socket
import struct
from contextlib import suppress

# Below the kernel's own range, where nothing else is given one. Each test process has a thousand.
_FIRST = 20000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
_PORTS = itertools.cycle(range(_FIRST, _FIRST + 1000, 8))


def free_ports(count):
    """Return a run of up to eight."""
    for first in itertools.islice(_PORTS, 125):
        with suppress(OSError):
            for port in range(first, first + count):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            return range(first, first + count)
    raise AssertionError("no free ports")


def reset_on_close(ports):
    """Have our connections on `ports` end with a reset. Otherwise each keeps its port a minute."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                continue
            with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as each:
                inet = each.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET
                if inet and each.getsockname()[1] in ports:
                    each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
