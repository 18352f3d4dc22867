"""Listing the tasks, threads and descriptors of this process, to find leaks."""

import asyncio
import os
import threading
from contextlib import suppress

_POOLS = "asyncio_", "AnyIO worker thread"  # these threads are the loop's, whoever used them


def held() -> set[str]:
    names = {thread.native_id: thread.name for thread in threading.enumerate()}
    found = set()
    with suppress(RuntimeError):  # no loop is running
        found = {f"task {task.get_name()}" for task in asyncio.all_tasks()}
    for thread in os.listdir("/proc/self/task"):
        if not (name := names.get(int(thread), "native")).startswith(_POOLS):
            found.add(f"thread {thread} ({name})")
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own, for one
            found.add(f"descriptor {descriptor} ({os.readlink(f'/proc/self/fd/{descriptor}')})")
    return found
