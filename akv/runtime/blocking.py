"""A runtime for an engine that has no event loop, or that blocks it."""

from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack, nullcontext
from types import TracebackType
from typing import Any, Self, TypeVar

import anyio
import torch
from anyio.from_thread import BlockingPortal, start_blocking_portal

from akv.cache.cache import Cache
from akv.cache.device import mark, wait_for
from akv.cache.pages import Pages
from akv.cache.scope import Scope
from akv.errors import ClosedError
from akv.outcomes import Result
from akv.prefix.prompt import Prompt
from akv.runtime.runtime import Runtime
from akv.telemetry.statistics import Statistics
from akv.ticket import Ticket
from akv.transfers.transfer import Transfer

_T = TypeVar("_T")


class BlockingTransfer:
    """A `Transfer` for any thread. `done`, `result` and `is_released` only read memory."""

    def __init__(self, owner: "BlockingRuntime", transfer: Transfer) -> None:
        self.ticket = transfer.ticket
        self._owner, self._transfer = owner, transfer

    def done(self) -> bool:
        """Whether the outcome is fixed. That says nothing about the pages: see `is_released`."""
        return self._transfer.done()

    def result(self) -> Result:
        """Return or raise the outcome, or raise `RuntimeError` if there is none yet."""
        return self._transfer.result()

    def is_released(self) -> bool:
        """Whether the pages may be reused."""
        return self._transfer.is_released()

    def cancel(self) -> None:
        """End the request now, unless it has ended already."""
        if not self.done():
            self._owner.call(lambda _: self._transfer.cancel())

    def wait(self, timeout: float | None = None) -> bool:
        """Block for both the outcome and the release, and say whether they came within `timeout`.

        Giving up leaves the transfer alone.
        """

        async def both(_: Runtime) -> None:
            with anyio.move_on_after(timeout):
                await self._transfer.internals.when_ended.wait()
                await self._transfer.released()

        if not (self.done() and self.is_released()):
            self._owner._run(both)  # noqa: SLF001 - `run` would first wait for the CUDA stream
        return self.done() and self.is_released()

    def __repr__(self) -> str:
        return repr(self._transfer).replace("akv.Transfer", "akv.BlockingTransfer")


class BlockingRuntime:
    """A `Runtime` on a thread of its own. Enter it once, with `with`, and call it from any thread.

    The arguments, and the methods that start a transfer, are those of `Runtime`. Each returns as
    soon as the transfer has started. On CUDA, the transfer waits for the work that is queued on
    the calling thread's current stream. `call` and `run` reach the rest of the runtime.
    """

    def __init__(self, cache: Cache, scope: Scope, **options: Any) -> None:
        self._runtime, self._device = Runtime(cache, scope, **options), cache.device
        self._portal: BlockingPortal | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.callback(portal.call, portal.stop, True)  # ends waits for memory that is held
            if self._device.type == "cuda":  # a new thread starts on device 0
                portal.call(torch.cuda.set_device, self._device)
            stack.enter_context(portal.wrap_async_context_manager(self._runtime))
            self._portal, self._stack = portal, stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._stack.__exit__(kind, raised, traceback)
        finally:
            self._portal = None

    def call(self, function: Callable[[Runtime], _T]) -> _T:
        """Return `function(runtime)`, called on the runtime's thread with the caller's stream.

        It must not block.
        """
        on_cuda = self._device.type == "cuda"
        stream = torch.cuda.current_stream(self._device) if on_cuda else None

        async def call(runtime: Runtime) -> _T:
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                return function(runtime)

        return self._run(call)

    def run(self, function: Callable[[Runtime], Awaitable[_T]]) -> _T:
        """Block for `await function(runtime)`, such as a `lookup` or a `drain`.

        On CUDA it starts once the work on the caller's stream is over, which a `shrink` relies on.
        """
        fired = mark(self._device)

        async def run(runtime: Runtime) -> _T:
            await wait_for(fired)
            return await function(runtime)

        return self._run(run)

    def send(self, ticket: Ticket, pages: Pages, **options: Any) -> BlockingTransfer:
        """See `Runtime.send`."""
        return self._start(lambda runtime: runtime.send(ticket, pages, **options))

    def receive(self, ticket: Ticket, pages: Pages, **options: Any) -> BlockingTransfer:
        """See `Runtime.receive`."""
        return self._start(lambda runtime: runtime.receive(ticket, pages, **options))

    def expect(self, ticket: Ticket, **options: Any) -> BlockingTransfer:
        """See `Runtime.expect`."""
        return self._start(lambda runtime: runtime.expect(ticket, **options))

    def decline(self, ticket: Ticket, **options: Any) -> BlockingTransfer:
        """See `Runtime.decline`."""
        return self._start(lambda runtime: runtime.decline(ticket, **options))

    def fetch(self, prompt: Prompt, pages: Pages, **options: Any) -> BlockingTransfer:
        """See `Runtime.fetch`."""
        return self._start(lambda runtime: runtime.fetch(prompt, pages, **options))

    def publish(self, prompt: Prompt, pages: Pages, **options: Any) -> BlockingTransfer:
        """See `Runtime.publish`."""
        return self._start(lambda runtime: runtime.publish(prompt, pages, **options))

    @property
    def sources(self) -> tuple[str, ...]:
        """See `Runtime.sources`."""
        return self._runtime.sources

    @property
    def failure(self) -> BaseException | None:
        """See `Runtime.failure`."""
        return self._runtime.failure

    def statistics(self) -> Statistics:
        """See `Runtime.statistics`."""
        return self._runtime.statistics()

    def _run(self, function: Callable[[Runtime], Awaitable[_T]]) -> _T:
        if (portal := self._portal) is None:
            raise ClosedError("the runtime has not started, or has closed: enter it with `with`")
        try:
            return portal.call(function, self._runtime)
        except CancelledError:
            raise ClosedError("the runtime closed during the call") from None

    def _start(self, start: Callable[[Runtime], Transfer]) -> BlockingTransfer:
        return BlockingTransfer(self, self.call(start))
