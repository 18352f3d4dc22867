"""One rank's runtime, for an engine that works in steps and polls."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import akv
from akv.integrations.common import orders
from akv.integrations.common.options import Options
from akv.integrations.common.reports import Report

# Seconds; a client's ticket may name any host, and such hosts must not fill the table of peers.
_DECLINE_WITHIN = 2.0

_Start = orders.Send | orders.Open | orders.Receive | orders.Fetch | orders.Publish


@dataclass
class _Started:
    transfer: akv.Transfer
    error: akv.AkvError | None = None  # of a `Feed` or a `Finish`, which cancelled the stream
    failure_reported: bool = False


class Worker:
    """Carries out orders on a runtime that has a thread of its own, and reports on them.

    Call it from one thread at a time. Every rank must be given the same orders, in the same order.

    Args:
        index: This rank's number among all that share `options`. A fixed port counts up by it.
        ranks: The engine's other processes, if it has any.
    """

    def __init__(
        self,
        cache: akv.Cache,
        scope: akv.Scope,
        options: Options,
        *,
        index: int = 0,
        ranks: akv.Ranks | None = None,
    ) -> None:
        self.runtime: akv.BlockingRuntime | None = None  # while it is started
        arguments = options.for_rank(index)
        self._new_runtime = partial(akv.BlockingRuntime, cache, scope, ranks=ranks, **arguments)
        self._options, self._stack = options, ExitStack()
        self._started: dict[str, _Started] = {}
        self._refused: list[Report] = []
        self._unclean: Exception | None = None  # why a runtime could not be closed

    def start(self) -> None:
        """Start a runtime, unless one is running. All ranks must do so together.

        Each start has new `sources`, so a ticket from before a `stop` cannot reach the new pages.
        """
        self._check_clean()
        if self.runtime is None:
            self.runtime = self._stack.enter_context(self._new_runtime())

    def stop(self) -> None:
        """End every order and registration. Once this returns, the cache may be unmapped.

        Raises:
            AkvError: Some memory is still in doubt, and must stay mapped until the process exits.
                So every later `stop` and `start` raises too.
        """
        self._check_clean()
        try:
            with self._stack:  # closing drains the runtime, so the stores finish their writes
                self.submit(map(orders.Cancel, self._started))
        except Exception as error:
            self._unclean = error
            raise
        finally:
            self.runtime = None

    def submit(self, batch: Iterable[orders.Order]) -> None:
        """Start a step's orders, with one call to the runtime's thread.

        On CUDA they wait for the work on the caller's current stream. An order that is refused does
        not raise, and is reported as failed.

        Raises:
            ValueError: An order has the name of one whose release has not been reported yet.
        """
        if not (batch := list(batch)):
            return
        if self.runtime is not None:
            self.runtime.call(partial(self._carry_out, batch))
            return
        error = akv.ClosedError("the runtime is stopped")
        self._refused += [Report(o.name, True, error) for o in batch if isinstance(o, _Start)]

    def poll(self) -> list[Report]:
        """Return what has failed or been released since the last call. It only reads memory.

        Raises:
            ClosedError: The runtime has failed, so its pages will never be released. Let the
                engine stop, which fails its requests and gives the memory back.
        """
        if self.runtime is not None and (failure := self.runtime.failure) is not None:
            raise akv.ClosedError(f"akv's runtime has failed: {failure!r}") from failure
        reports, self._refused = self._refused, []
        for name, started in list(self._started.items()):
            if started.transfer.is_released():
                reports.append(_report(name, self._started.pop(name), released=True))
            elif started.transfer.done() and not started.failure_reported:
                report = _report(name, started, released=False)
                if report.error is not None:
                    started.failure_reported = True
                    reports.append(report)
        return reports

    def is_claimed(self, name: str) -> bool:
        """Whether a receiver has pages for this open stream. It only reads memory."""
        transfer = self._started[name].transfer if name in self._started else None
        return isinstance(transfer, akv.Stream) and transfer.claimed

    def refusal(self, name: str) -> akv.AkvError | None:
        """Why a receiver could not take this open stream. It only reads memory."""
        transfer = self._started[name].transfer if name in self._started else None
        return transfer.refusal if isinstance(transfer, akv.Stream) else None

    def wait(self, name: str, timeout: float | None = None) -> bool:
        """Block until an order is over, or for `timeout`, and say whether it is released."""
        if (started := self._started.get(name)) is None:
            return True
        if self.runtime is not None:
            akv.BlockingTransfer(self.runtime, started.transfer).wait(timeout)
        return started.transfer.is_released()

    def _check_clean(self) -> None:
        if self._unclean is not None:
            raise akv.MemoryHeldError(
                f"the cache must stay mapped until this process exits: {self._unclean}"
            ) from self._unclean

    def _carry_out(self, batch: list[orders.Order], runtime: akv.Runtime) -> None:
        for order in batch:
            match order:
                case orders.Expect(ticket):
                    with suppress(akv.AkvError):  # the receive will fail for the same reason
                        runtime.expect(ticket, timeout=self._options.queue_timeout)
                case orders.Decline(ticket):
                    with suppress(akv.AkvError):  # the offer ends at its claim timeout
                        runtime.decline(ticket, timeout=_DECLINE_WITHIN)
                case orders.Feed() | orders.Finish() | orders.Cancel():
                    if (started := self._started.get(order.name)) is not None:
                        _continue(started, order)
                case _:
                    if order.name in self._started:
                        raise ValueError(f"the order {order.name!r} is still open")
                    try:
                        self._started[order.name] = _Started(self._begin(order, runtime))
                    except akv.AkvError as error:  # nothing was started, so nothing is leased
                        self._refused.append(Report(order.name, True, error))

    def _begin(self, order: _Start, runtime: akv.Runtime) -> akv.Transfer:
        claim, load = self._options.claim_timeout, self._options.load_timeout
        match order:
            case orders.Send(_, ticket, pages, aux, timeout):
                return runtime.send(ticket, pages, aux=aux, claim_timeout=timeout or claim)
            case orders.Open(_, ticket, timeout):
                return runtime.stream(ticket, claim_timeout=timeout or claim)
            case orders.Receive(_, ticket, pages, have, tokens, timeout):
                return runtime.receive(
                    ticket, pages, have=have, tokens=tokens, timeout=timeout or load
                )
            case orders.Fetch(_, prompt, pages, have, tokens, source):
                return runtime.fetch(
                    prompt, pages, have=have, tokens=tokens, timeout=load, source=source
                )
            case orders.Publish(_, prompt, pages, have, tokens, history):
                return runtime.publish(prompt, pages, have=have, tokens=tokens, history=history)


def _continue(started: _Started, order: orders.Feed | orders.Finish | orders.Cancel) -> None:
    try:
        match order, started.transfer:
            case orders.Cancel(), transfer:
                transfer.cancel()
            case orders.Feed(_, pages, tokens, layers), akv.Stream() as stream:
                stream.feed(pages, tokens=tokens, layers=layers)
            case orders.Finish(_, pages, aux), akv.Stream() as stream:
                stream.finish(pages, aux=aux)
            case _:
                raise akv.ConfigError(f"the order {order.name!r} is not a stream")
    except akv.AkvError as error:
        started.error = started.error or error
        started.transfer.cancel()


def _report(name: str, started: _Started, *, released: bool) -> Report:
    if not started.transfer.done():  # a publish; its outcome comes later, and no engine needs it
        return Report(name, released)
    try:
        result = started.transfer.result()
    except akv.AkvError as error:
        return Report(name, released, started.error or error)
    return Report(name, released, None, result.tokens, result.aux, result.bytes)
