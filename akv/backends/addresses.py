"""Resolving a host without blocking the loop."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

Addresses = list[tuple[socket.AddressFamily, Any]]


async def resolve(host: str, port: int) -> Addresses:
    """Return the host's addresses, IPv4 first, so that both ends of a connection pick the same.

    Raises:
        OSError: It has none, or there was no descriptor or thread with which to ask.
        UnicodeError: No name can be spelt like this.
    """

    def look_up(flags: int) -> Addresses:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags)
        distinct = dict.fromkeys((entry[0], entry[4]) for entry in found)
        return sorted(distinct, key=lambda entry: entry[0])

    with suppress(socket.gaierror):
        return look_up(socket.AI_NUMERICHOST)

    answer = Future[Addresses]()

    def ask() -> None:
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(look_up(0))
            except Exception as error:
                answer.set_exception(error)

    # Not the loop's executor: a name server that stalls would then hold up the process's exit.
    thread = threading.Thread(target=ask, name="akv-resolve", daemon=True)
    try:
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise OSError(f"cannot look {host} up: {error!r}") from None
    try:
        return await asyncio.wrap_future(answer)
    finally:
        if answer.done():
            thread.join()
