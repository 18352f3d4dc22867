"""Turning a shortage of memory, threads or descriptors into an `OSError` with an `errno`.

A shortage must fail one call, and not the whole store. The runtime recognises it by that `errno`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from akv.backends.shortages import shortage_of


def failure(message: str, cause: BaseException | None) -> OSError:
    """Return the `OSError` to raise for a client's error. A shortage as `cause` sets `errno`."""
    return OSError(number, message) if (number := shortage_of(cause)) else OSError(message)


@contextmanager
def shortage_as_os_error() -> Iterator[None]:
    """Raise a shortage as `OSError`. The block must be done with its buffers however it ends."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not shortage_of(error):
            raise
        raise failure(str(error) or "out of memory", error) from error
