"""What supervisor and worker share. Only workers import akv, which takes seconds."""

import os
from dataclasses import dataclass, field

from tests.support.slowdown import SLOWDOWN

PATHS = "local", "tcp", "plain"  # the keys of `tests.support.workers.PATHS`
VERBS = "verbs"  # one more path, which needs an RDMA port and so runs only if it is named
SETTLE_WITHIN = 15.0 * SLOWDOWN
LONG_PAGES = 512  # 16 MiB, so that a write is still going when it has been seen to start
TIER_PAGES = LONG_PAGES + 64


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
    peers: tuple = ()  # the addresses of its `peer://` entries
    constants: dict = field(default_factory=dict)  # new values for akv's own, by their full names
    device: str = field(default_factory=default_device)
    free_on_timeout: bool = False
    fail_together: bool = False
    bug: str | None = None  # a function of `tests.chaos.bugs`
    verbose: bool = False
