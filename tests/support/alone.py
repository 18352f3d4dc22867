"""Running a scenario in a child, which may lower its limits and have a network to itself."""

import asyncio
import ctypes
import os
import subprocess
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from pathlib import Path

import pytest

import akv
from tests.support.caches import SCOPE, Kv
from tests.support.forks import preload, run_forked
from tests.support.workers import Worker

preload(__name__)

_NEW_USER_NETWORK_AND_MOUNT_NAMESPACES, _BIND = 0x10000000 | 0x40000000 | 0x20000, 0x1000
_NOT_ALLOWED = 77
_PATIENCE = 60
_SETTINGS = akv.Settings(drain_timeout=0, fence_timeout=0.05, slot_bytes=1 << 16, spare_bytes=0)
_requests = count()


def run_alone(scenario, *arguments, hosts=None, commands=()):
    """With `hosts`, the child has that /etc/hosts, and a network that `commands` of `ip` set up."""
    done = run_forked(_main, scenario, arguments, hosts, commands)
    if done.returncode == _NOT_ALLOWED:
        pytest.skip("this machine does not allow a network namespace")
    assert done.returncode == 0, done.stderr
    return done


def _main(scenario, arguments, hosts, commands):
    if hosts is not None:
        try:
            _isolate(hosts, commands)
        except (OSError, subprocess.CalledProcessError):
            os._exit(_NOT_ALLOWED)
    asyncio.run(asyncio.wait_for(scenario(*arguments), _PATIENCE))


def _isolate(hosts, commands):
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    if libc.unshare(_NEW_USER_NETWORK_AND_MOUNT_NAMESPACES):
        raise OSError("unshare")
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"0 {user} 1"),
        ("gid_map", f"0 {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)
    with tempfile.NamedTemporaryFile("w") as file:
        print(hosts, file=file, flush=True)
        if libc.mount(file.name.encode(), b"/etc/hosts", None, _BIND, None):
            raise OSError("mount")
    script = "\n".join(["link set dev lo up", *commands])
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)


@asynccontextmanager
async def workers():
    """Yield a function that starts a worker on the plain TCP transport."""
    async with AsyncExitStack() as stack:

        async def start(**options):
            kv = Kv()
            runtime = akv.Runtime(kv.cache, SCOPE, transport="tcp", settings=_SETTINGS, **options)
            return Worker(kv, await stack.enter_async_context(runtime))

        yield start


async def hand_over(prefill, decode, source=None):
    """Move one request, and check its bytes."""
    number = next(_requests)
    ticket = akv.Ticket(f"req{number}", source=source or prefill.runtime.endpoint, tokens=20)
    transfers = [prefill.send(ticket, salt=number % 50)]
    try:
        transfers.append(decode.receive(ticket))
        await transfers[1]
        await transfers[0]
    finally:
        for transfer in transfers:
            transfer.cancel()
            await transfer.released()
    assert decode.holds(ticket, salt=number % 50)
