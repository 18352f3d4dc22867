"""A moment without memory or a thread must fail one call, and not close the store."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN


def client_error(message: str, number: int | None) -> OSError:
    """Keep the `errno` behind a client's failure if it shows that the server is not to blame."""
    return OSError(number, message) if number in _SHORTAGES else OSError(message)


@contextmanager
def shortage_as_os_error() -> Iterator[None]:
    """The block must have finished with its buffers however it ends."""
    try:
        yield
    except MemoryError as error:
        raise OSError(errno.ENOMEM, "this process is out of memory") from error
    except RuntimeError as error:
        # Python has no class for a thread or a lock that it cannot make.
        if not str(error).startswith(("can't start new thread", "can't allocate")):
            raise
        raise OSError(errno.EAGAIN, f"this process {error}") from error
