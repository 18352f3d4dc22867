"""The workers of a run, as the command sees them."""

import asyncio
import itertools
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar, overload

import msgspec

from akv.cli import loopback
from akv.cli.children import ChildError
from akv.cli.forks import Fork, fork
from akv.cli.hosts import Remote, Site
from akv.cli.qualify.options import Limits, Setup
from akv.cli.qualify.records import Host

WORKER = "akv.cli.qualify.worker"

T = TypeVar("T")


class WorkerHandle:
    """Calls one worker on either host, with a deadline. `ask` also checks the answer's type."""

    def __init__(self, name: str, worker: Fork | Remote, patience: float) -> None:
        self.name, self._worker, self._patience = name, worker, patience

    async def call(self, method: str, /, **arguments: Any) -> Any:
        if isinstance(self._worker, Remote):  # it has a deadline of its own
            return await self._worker.call("keeper", call=method, arguments=arguments)
        try:
            return await asyncio.wait_for(self._worker.call(method, **arguments), self._patience)
        except TimeoutError:
            raise ChildError(
                f"the {self.name} process did not answer within {self._patience:g} s: "
                "on a slow machine, raise --timeout"
            ) from None

    @overload
    async def ask(self, kind: type[T], method: str, /, **arguments: Any) -> T: ...

    @overload
    async def ask(self, kind: Any, method: str, /, **arguments: Any) -> Any: ...

    async def ask(self, kind: Any, method: str, /, **arguments: Any) -> Any:
        try:
            return msgspec.convert(await self.call(method, **arguments), kind)
        except msgspec.ValidationError as error:
            raise ChildError(f"the {self.name}'s answer to {method} is wrong: {error}") from None


class LocalWorker(WorkerHandle):
    """A worker on this host. Closing it kills its process."""

    host: Host

    def __init__(self, name: str, process: Fork, limits: Limits, exits: AsyncExitStack) -> None:
        super().__init__(name, process, limits.call)
        self.process, self.aclose = process, exits.aclose

    @classmethod
    async def start(cls, name: str, setup: Setup, limits: Limits, env: Mapping[str, str]) -> Self:
        async with AsyncExitStack() as on_error:
            exits = await on_error.enter_async_context(AsyncExitStack())
            try:
                async with asyncio.timeout(limits.start):
                    process = await exits.enter_async_context(
                        fork(name, WORKER, "QualifyWorker", env)
                    )
            except TimeoutError:
                raise ChildError(
                    f"the {name} process did not start within {limits.start:g} s: "
                    "on a slow machine, raise --timeout"
                ) from None
            worker = cls(name, process, limits, exits)
            worker.host = await worker.ask(Host, "configure", setup=setup)
            on_error.pop_all()
        return worker


async def survey(setup: Setup, limits: Limits) -> Host:
    """Ask a worker what this host has, which also finds any mistake in its options."""
    worker = await LocalWorker.start("first worker", setup, limits, os.environ)
    await worker.aclose()
    return worker.host


class WorkerSet:
    """A run's workers. Each starts when it is first needed, and again after it is dismissed.

    Args:
        remote: The host that listens, if the keeper is there.
        other_device: The keeper's device, if it is on this host and not on the device of `setup`.
    """

    def __init__(
        self,
        setup: Setup,
        site: Site,
        mib: int,
        limits: Limits,
        remote: Remote | None = None,
        other_device: str | None = None,
    ) -> None:
        self._setup, self._site, self._mib, self.limits = setup, site, mib, limits
        self._remote, self._other_device = remote, other_device
        self._locals: dict[str, LocalWorker] = {}
        self._remote_keeper: WorkerHandle | None = None
        self.seeds = itertools.count()

    async def keeper(self) -> WorkerHandle:
        if self._remote is None:
            return await self.local("keeper")
        if self._remote_keeper is None:
            await self._remote.call("renew", mib=self._mib, limits=self.limits)
            self._remote_keeper = WorkerHandle("keeper", self._remote, self.limits.call)
        return self._remote_keeper

    async def local(self, name: str) -> LocalWorker:
        if name not in self._locals:
            env = loopback.environment(os.environ) if self._site.loopback else os.environ
            setup = self._setup
            if name == "keeper" and self._other_device:
                setup = setup._replace(device=self._other_device)
            worker = self._locals[name] = await LocalWorker.start(name, setup, self.limits, env)
            await worker.call("allocate", site=self._site, mib=self._mib, limits=self.limits)
        return self._locals[name]

    async def dismiss(self, name: str) -> None:
        await self._locals.pop(name).aclose()

    async def reset(self) -> None:
        """Dismiss the workers of both hosts."""
        await self.aclose()
        if self._remote is not None:
            self._remote_keeper = None
            await self._remote.call("dismiss")

    async def aclose(self) -> None:
        """Dismiss the workers of this host."""
        async with AsyncExitStack() as exits:
            for name in self._locals:
                exits.push_async_callback(self.dismiss, name)
