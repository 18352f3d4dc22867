"""A moment without memory, a thread or a descriptor must fail one call, and not the store.

The runtime knows such a failure by its `errno`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from akv.backends.shortages import shortage_of


def failure(message: str, cause: BaseException | None) -> OSError:
    """The error to raise in place of a client's, which `cause` lay behind."""
    return OSError(number, message) if (number := shortage_of(cause)) else OSError(message)


@contextmanager
def shortage_as_os_error() -> Iterator[None]:
    """The block must have finished with its buffers however it ends."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not shortage_of(error):
            raise
        raise failure(str(error) or "out of memory", error) from error
