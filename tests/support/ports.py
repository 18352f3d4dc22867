"""Letting a new agent take a port that an old one has used."""

import os
import socket
import struct
from contextlib import suppress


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
