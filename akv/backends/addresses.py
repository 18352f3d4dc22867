"""Resolving a host without blocking the loop."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

Addresses = list[tuple[socket.AddressFamily, Any]]

_PATIENCE = 1.0  # seconds to wait for a name whose last answer is known
_REMEMBERED = 16384
_last_answers: dict[str, Addresses] = {}


async def resolve(host: str, port: int) -> Addresses:
    """Return the host's addresses, IPv4 first, so that both ends of a connection pick the same.

    If the lookup of a name fails or stalls, its last answer is used. A connection that drops can
    then be made again while the name server is down.

    Raises:
        OSError: The host has no address, or no descriptor or thread was free for the lookup.
        UnicodeError: `host` is not a valid name.
    """
    with suppress(socket.gaierror):
        return _look_up(host, port, socket.AI_NUMERICHOST)
    if (last := _last_answers.get(host)) is None:
        found = await _ask(host)
    else:
        try:
            found = await asyncio.wait_for(_ask(host), _PATIENCE)
        except OSError:
            found = last
    return [(family, (address[0], port, *address[2:])) for family, address in found]


def _look_up(host: str, port: int, flags: int) -> Addresses:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags)
    distinct = dict.fromkeys((entry[0], entry[4]) for entry in found)
    return sorted(distinct, key=lambda entry: entry[0])


async def _ask(host: str) -> Addresses:
    answer = Future[Addresses]()

    def ask() -> None:
        if answer.set_running_or_notify_cancel():
            try:
                found = _look_up(host, 0, 0)
                if len(_last_answers) >= _REMEMBERED:
                    _last_answers.clear()
                _last_answers[host] = found
                answer.set_result(found)
            except Exception as error:
                answer.set_exception(error)

    # The loop's executor is not used, because a name server that stalls would then hold up the
    # process's exit.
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
