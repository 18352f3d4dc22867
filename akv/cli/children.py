"""The worker processes of the commands. A call and its answer are each a line of JSON."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Protocol

import msgspec

from akv.cli.loopback import environment

LONGEST_LINE = 64 << 20
_EXIT_WITHIN = 10.0


class ChildError(Exception):
    """A worker could not do what it was asked."""


class Subprocess(Protocol):
    """What a `WorkerProcess` needs of an `asyncio` subprocess."""

    @property
    def stdin(self) -> asyncio.StreamWriter | None: ...

    @property
    def stdout(self) -> asyncio.StreamReader | None: ...

    @property
    def pid(self) -> int: ...

    async def wait(self) -> int: ...


class WorkerProcess:
    """The command's end of one worker, which answers one call at a time."""

    def __init__(self, name: str, process: Subprocess) -> None:
        self.name = name
        self.process = process

    async def call(self, method: str, /, **arguments: Any) -> Any:
        """Await `method` of the object that the worker serves."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        self.process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
        try:
            line = await self.process.stdout.readline()
        except ConnectionError:  # a fork's socket raises this where a pipe would just end
            line = b""
        if not line:
            raise ChildError(f"the {self.name} process exited with {await self.process.wait()}")
        error, result = json.loads(line)
        if error is not None:
            raise ChildError(f"{error} (in the {self.name} process)")
        return result


@asynccontextmanager
async def spawn(
    name: str, module: str, env: Mapping[str, str] | None = None, *, loopback: bool = True
) -> AsyncIterator[WorkerProcess]:
    """Run `python -m module`, which must call `serve`. `loopback` says that it listens there."""
    env = os.environ if env is None else env
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=environment(env) if loopback else env,
        limit=LONGEST_LINE,
        start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers
    )
    assert process.stdin is not None
    try:
        yield WorkerProcess(name, process)
        process.stdin.close()
        await asyncio.wait_for(process.wait(), _EXIT_WITHIN)
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def together(*calls: Awaitable[Any], finish: bool = False) -> list[Any]:
    """Await all of `calls`. The first failure cancels the rest, and is raised.

    With `finish` the rest are awaited instead, so that no late answer is taken for the next call's.
    """
    if not (tasks := [asyncio.ensure_future(call) for call in calls]):
        return []
    try:
        if finish:
            await asyncio.wait(tasks)
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def serve(worker: object) -> None:
    """Answer calls until the parent closes standard input, or dies."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    calls = asyncio.StreamReader(LONGEST_LINE)
    loop = asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(calls), sys.stdin)

    def reply(line: bytes) -> None:
        answers.write(line)
        answers.flush()

    await answer_calls(worker, calls, reply)


async def answer_calls(
    worker: object, calls: asyncio.StreamReader, reply: Callable[[bytes], None]
) -> None:
    """Answer one call at a time, until there are no more."""
    while line := await calls.readline():
        method, arguments = json.loads(line)
        try:
            answer = [None, await getattr(worker, method)(**arguments)]
        except Exception as error:
            answer = [str(error) if type(error) is ValueError else repr(error), None]
        reply(json.dumps(answer, default=msgspec.to_builtins).encode() + b"\n")
