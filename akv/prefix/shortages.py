"""Telling a shortage in this process from a failure of a store."""

import torch

from akv.backends.shortages import shortage_of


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
