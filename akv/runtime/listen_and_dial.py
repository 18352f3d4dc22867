"""Listening on, and dialling, a host whose name may resolve to several addresses."""

import errno
import socket
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from akv.backends import resolve

_HEAD_START = 0.25  # seconds, as in RFC 8305

T = TypeVar("T")


async def race(
    tasks: TaskGroup,
    attempt: Callable[[T, Callable[[], None]], Coroutine[Any, Any, None]],
    addresses: Iterable[T],
) -> None:
    """Dial several addresses in turn, without waiting long for one that drops our packets.

    Each attempt starts once the one before it has failed or had its head start. An attempt that
    succeeds must cancel `tasks`. One that fails must call its second argument, and this returns
    once all have failed.
    """
    failures = []
    for address in addresses:
        failures.append(failed := anyio.Event())
        tasks.start_soon(attempt, address, failed.set)
        with anyio.move_on_after(_HEAD_START):
            await failed.wait()
    for failed in failures:
        await failed.wait()


async def listen_on(host: str, port: int) -> socket.socket:
    """Listen on the first of the host's addresses that is this machine's. `::` is both families."""
    *others, last = await resolve(host, port)
    for entry in others:
        try:
            return _server(*entry)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
    return _server(*last)


def _server(family: int, address: Any) -> socket.socket:
    listening = socket.create_server(
        address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address[0] == "::"
    )
    listening.setblocking(False)
    return listening
