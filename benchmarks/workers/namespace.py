"""A process for the other libraries, which can first move into a network with only loopback.

Mooncake listens on every address of its host, and gives whoever connects its registered memory.
"""

import asyncio
import ctypes
import fcntl
import os
import socket
import struct
from functools import cached_property
from typing import Any

from akv.cli.children import serve

_NEW_USER, _NEW_NET = 0x10000000, 0x40000000  # CLONE_NEWUSER, CLONE_NEWNET
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP


class NamespaceWorker:
    """Passes calls on to a `RivalWorker`, which it imports only at the first of them.

    The import starts threads, and any that start before `isolate` stay outside the namespace.
    """

    async def isolate(self, join: int | None) -> str | None:
        """Make a network namespace, or enter that of the process `join`. Return any refusal."""
        try:
            _make() if join is None else _enter(join)
        except OSError as error:
            return str(error)
        return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._side, name)

    @cached_property
    def _side(self) -> object:
        from benchmarks.workers.rivals import RivalWorker

        return RivalWorker()


def _make() -> None:
    try:
        _libc("unshare", _NEW_NET)
    except PermissionError:
        ids = os.geteuid(), os.getegid()
        _libc("unshare", _NEW_USER | _NEW_NET)
        _keep_our_ids(*ids)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _keep_our_ids(user: int, group: int) -> None:
    """A user without a mapping cannot create files."""
    settings = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in settings.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def _enter(pid: int) -> None:
    for kind in "user", "net":
        if not os.path.samefile(theirs := f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}"):
            with open(theirs, "rb") as namespace:
                _libc("setns", namespace.fileno(), 0)


def _libc(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    asyncio.run(serve(NamespaceWorker()))
