"""Dialling a host that has several addresses, of which any may refuse or drop our packets."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

_HEAD_START = 0.25  # seconds, as in RFC 8305

T = TypeVar("T")


async def race(
    tasks: TaskGroup,
    attempt: Callable[[T, Callable[[], None]], Coroutine[Any, Any, None]],
    addresses: Iterable[T],
) -> None:
    """Start an attempt for each address, once the one before has failed or had its head start.

    An attempt that succeeds cancels `tasks`. One that fails calls its second argument, and this
    returns when all have.
    """
    failures = []
    for address in addresses:
        failures.append(failed := anyio.Event())
        tasks.start_soon(attempt, address, failed.set)
        with anyio.move_on_after(_HEAD_START):
            await failed.wait()
    for failed in failures:
        await failed.wait()
