"""Keeping the memory that a backend has registered allocated, whatever the host drops."""

import ctypes
import threading
from typing import Protocol

from akv.errors import ConfigError

_ALIVE: set["KeepAlive"] = set()
_LOCK = threading.Lock()


class Backend(Protocol):
    @property
    def exclusive(self) -> bool: ...


class KeepAlive:
    """Taken before a backend registers anything. It also stands for the backend being alive.

    Raises:
        ConfigError: The backend allows one instance in a process, and there is one.
    """

    def __init__(self, name: str, backend: Backend | None, *memory: object) -> None:
        self._backend, self._memory = backend, memory
        with _LOCK:
            alone = backend is not None and backend.exclusive
            if alone and any(type(hold._backend) is type(backend) for hold in _ALIVE):
                raise ConfigError(
                    f"{name} allows one instance in a process, and another has not shut down clean"
                )
            _ALIVE.add(self)

    def release(self) -> None:
        """The backend has shut down clean, and has returned all that it was lent."""
        with _LOCK:
            _ALIVE.discard(self)

    def keep(self) -> None:
        """For good: the interpreter clears its modules as it shuts down, while a write may land."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
