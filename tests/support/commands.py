"""The workers of akv's commands as forks, so that none imports torch or transformers again."""

import asyncio
import json
import os
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

from akv.cli import children
from tests.support.forks import forks, run_module


@asynccontextmanager
async def spawn(name, module, env=None, *, loopback=True):
    """Stands in for `children.spawn`. Each worker is still a process of its own."""
    ours, theirs = socket.socketpair()
    with theirs:
        arguments = module, theirs, dict(os.environ if env is None else env)
        (process := forks().Process(target=_run, args=arguments, daemon=True)).start()
    process.stdout, process.stdin = await asyncio.open_connection(sock=ours, limit=64 << 20)
    try:
        yield children.WorkerProcess(name, process)
    finally:
        process.stdin.close()
        await asyncio.to_thread(process.join, 60)
        process.kill()
    assert process.exitcode == 0


def on_this_loop(worker_class):
    """Return a stand-in for `children.spawn` that runs a benchmark's workers in this process."""

    @asynccontextmanager
    async def spawn(name, module, env):
        worker = worker_class()

        async def call(method, /, **arguments):
            return json.loads(json.dumps(await getattr(worker, method)(**arguments)))

        try:
            yield SimpleNamespace(call=call)
        finally:
            await worker.close_runtime()

    return spawn


def _run(module, end, env):
    os.environ.clear()
    os.environ.update(env)
    run_module(module, end)
