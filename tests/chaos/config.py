"""What supervisor and worker share. Only workers import akv, which takes seconds."""

import os
from dataclasses import dataclass, field

from tests.support.slowdown import SLOWDOWN

PATHS = "local", "tcp", "plain"  # the keys of `tests.support.workers.PATHS`
VERBS = "verbs"  # one more path, which needs an RDMA port and so runs only if it is named
SETTLE_WITHIN = 15.0 * SLOWDOWN


def default_device():
    """That of the test run, if this is part of one. See `tests.support.devices`."""
    return os.environ.get("PYTEST_AKV_DEVICE", "cpu")


def name_of(path, device):
    """Return what a runtime calls one of `PATHS`, or `VERBS`."""
    local = "shared-slots" if device.startswith("cpu") else "cuda-ipc"
    return {"local": local, "tcp": "nixl", VERBS: "nixl", "plain": "tcp"}[path]


@dataclass(frozen=True)
class Config:
    name: str
    path: str
    listen: str
    pages: int
    settings: dict
    options: dict = field(default_factory=dict)  # more arguments for the runtime
    namespace: int | None = None
    device: str = field(default_factory=default_device)
    free_on_timeout: bool = False
    fail_together: bool = False
    verbose: bool = False
