"""Why a fetch or a publish succeeded with fewer tokens than it could have."""

from typing import Literal

import torch

from akv.backends.shortages import shortage_of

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


def is_shortage(error: BaseException | None) -> bool:
    """Whether this process lacked a thread, a descriptor or memory, which is no store's fault."""
    match error:
        case torch.OutOfMemoryError():
            return True
        case BaseExceptionGroup():
            return all(map(is_shortage, error.exceptions))
        case OSError() if is_shortage(error.__cause__):
            return True
    return shortage_of(error) is not None
