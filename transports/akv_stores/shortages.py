"""A moment without memory, a thread or a descriptor must fail one call, and not the store.

The runtime knows such a failure by its `errno`.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_SCARCE = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN


def failure(message: str, cause: BaseException | None) -> OSError:
    """The error to raise in place of a client's, which `cause` lay behind."""
    return OSError(number, message) if (number := _shortage(cause)) else OSError(message)


@contextmanager
def shortage_as_os_error() -> Iterator[None]:
    """The block must have finished with its buffers however it ends."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _shortage(error):
            raise
        raise failure(str(error) or "out of memory", error) from error


def _shortage(error: BaseException | None) -> int | None:
    match error:
        case MemoryError():
            return errno.ENOMEM
        case OSError() if error.errno in _SCARCE:
            return error.errno
        case RuntimeError() if str(error).startswith(("can't start new thread", "can't allocate")):
            return errno.EAGAIN  # Python has no class for a thread or a lock that it cannot make
    return None
