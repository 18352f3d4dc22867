"""Telling whether the host's network devices have changed."""

from contextlib import suppress
from pathlib import Path

_SIGNS = (
    "sys/class/net/*/operstate",
    "sys/class/net/*/carrier_changes",
    "sys/class/infiniband/*/ports/*/state",
    "proc/net/route",
)


def devices() -> dict[Path, bytes]:
    """Return a value that changes when a link or an address comes or goes.

    An agent uses only the devices that were up when it was made, for as long as it lives.
    """
    signs = {}
    for pattern in _SIGNS:
        for path in Path("/").glob(pattern):
            with suppress(OSError):  # the device has just gone
                signs[path] = path.read_bytes()
    return signs
