"""Keeping memory allocated while a backend has it registered, even if the engine drops it."""

import ctypes

_ALIVE: set["KeepAlive"] = set()


class KeepAlive:
    """A global reference to the owners of some memory. Make it before that memory is registered."""

    def __init__(self, *owners: object) -> None:
        self._owners = owners
        _ALIVE.add(self)

    def release(self) -> None:
        """Drop the reference, once the backend has shut down and stopped using the memory."""
        _ALIVE.discard(self)

    def keep_for_good(self) -> None:
        """Leak the memory, because a write may still land in it.

        A global is not enough for that, since the interpreter clears its modules as it shuts down.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
