"""Why a fetch or a publish succeeded with fewer tokens than it could have."""

import errno
from typing import Literal

import torch

Shortfall = Literal[
    "store_failed",  # a store is down, full, late or closed
    "damaged",  # an entry could not be read
    "timeout",  # the fetch's own
    "pages_needed",  # the publish gave way to an allocation or a shrink
    "overloaded",  # the runtime is at `max_sends` or `max_receives`, or a store at `lease_bytes`
    "too_long",  # the rest of the prompt would only evict its head
    "shortage",  # the process lacked a thread, a descriptor or memory
    "drain",
    "no_store",  # none takes publishes, or the prompt has no name
]

_SCARCE = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN


def is_shortage(error: BaseException | None) -> bool:
    """Whether this process lacked a thread, a descriptor or memory, which is no store's fault."""
    match error:
        case MemoryError() | torch.OutOfMemoryError():
            return True
        case BaseExceptionGroup():
            return all(map(is_shortage, error.exceptions))
        case OSError():
            return error.errno in _SCARCE or is_shortage(error.__cause__)
        case RuntimeError():  # Python has no class for a thread or a lock that it cannot make
            return str(error).startswith(("can't start new thread", "can't allocate"))
    return False
