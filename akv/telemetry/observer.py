"""Reporting one transfer's progress to the log, the statistics and the trace."""

import logging
import time
from typing import Literal

from akv.errors import AkvError
from akv.log import log, wanted
from akv.outcomes import Result
from akv.telemetry.statistics import Counters
from akv.telemetry.tracing import Trace
from akv.ticket import Ticket

_Level = Literal["debug", "info", "warning"]


class TransferObserver:
    """Follows one transfer from its start to its release. It decides nothing about memory."""

    def __init__(self, counters: Counters, kind: str, ticket: Ticket) -> None:
        self._counters, self._kind, self._ticket = counters, kind, ticket
        self.peer = None if kind in ("send", "fetch", "publish") else str(ticket.source)
        self.trace = Trace.start(kind, ticket)
        self._started = time.monotonic()
        self._ended: float | None = None
        self.log("debug", "transfer_started", tokens=ticket.tokens)

    @property
    def seconds(self) -> float:
        """How long ago the transfer started."""
        return time.monotonic() - self._started

    def log(self, level: _Level, event: str, **fields: object) -> None:
        if level != "debug" or wanted(logging.DEBUG):
            ticket = self._ticket
            bound = {"request": ticket.key, "attempt": ticket.attempt, "peer": self.peer}
            log(level, event, kind=self._kind, **bound, **fields)

    def ended(self, outcome: Result | AkvError, moving: float | None, sender_trace: str) -> None:
        """Count and log the outcome. `moving` is the time since bytes could first move."""
        self._ended, kind, counters = time.monotonic(), self._kind, self._counters
        if kind in ("send", "receive"):
            counters.time(kind, "wait", max(0.0, self._ended - self._started - (moving or 0)))
        if moving is not None:
            counters.time(kind, "move", moving)
        if isinstance(outcome, AkvError):
            counters.transfers[kind][name := type(outcome).__name__] += 1
            self.log("info", "transfer_failed", error=name, cause=str(outcome), retry=outcome.retry)
        else:
            self._succeeded(outcome)
        if self.trace is not None:
            self.trace.conclude(outcome, self.peer, sender_trace)

    def released(self, size: int) -> None:
        if self._ended is not None and size:
            self._counters.time(self._kind, "release", time.monotonic() - self._ended)
        self.log("debug", "transfer_released")

    def _succeeded(self, result: Result) -> None:
        kind, counters = self._kind, self._counters
        counters.bytes[kind] += result.bytes
        if (cause := result.shortfall) is None:
            counters.transfers[kind]["ok"] += 1
            self.log("debug", "transfer_succeeded", bytes=result.bytes)
        else:
            counters.transfers[kind][name := "dropped" if kind == "publish" else "cut_short"] += 1
            counters.shortfalls[kind][cause] += 1
            level: _Level = "warning" if counters.shortfalls[kind][cause] == 1 else "info"
            self.log(level, f"{kind}_{name}", cause=cause, tokens=result.tokens)
