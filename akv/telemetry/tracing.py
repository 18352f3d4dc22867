"""An OpenTelemetry span for each transfer of pages, if the host has set a tracer provider."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from akv.errors import AkvError
from akv.log import log
from akv.outcomes import Result
from akv.ticket import Ticket

_KINDS = {"send": "PRODUCER", "receive": "CONSUMER", "fetch": "CLIENT", "publish": "CLIENT"}
_HEADER = "traceparent"


class Trace:
    """The span of one transfer, from the call until it has both an outcome and a release.

    A receive's span is created at its outcome, and dated back. By then the sender's span is known.
    That becomes its parent, or a link if the caller had a span of its own.
    """

    def __init__(self, kind: str, ticket: Ticket) -> None:
        from opentelemetry import context, trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._api, self._codec = trace, TraceContextTextMapPropagator()
        self._kind, self._ticket = kind, ticket
        self._caller, self._started = context.get_current(), time.time_ns()
        self._span: Any = None
        self.header = ""
        if kind != "receive":
            self._open("")

    @classmethod
    def start(cls, kind: str, ticket: Ticket) -> "Trace | None":
        api = sys.modules.get("opentelemetry.trace")
        if api is None or kind not in _KINDS:
            return None
        with _guarded():
            if not isinstance(api.get_tracer_provider(), api.ProxyTracerProvider):
                return cls(kind, ticket)
        return None

    def conclude(self, outcome: Result | AkvError, peer: str | None, sender_trace: str) -> None:
        with _guarded():
            span = self._span or self._open(sender_trace)
            span.add_event("outcome")
            span.set_attributes({"akv.peer": peer} if peer else {})
            if isinstance(outcome, AkvError):
                span.set_attribute("error.type", type(outcome).__name__)
                span.set_status(self._api.StatusCode.ERROR, str(outcome))
            else:
                span.set_attribute("akv.bytes", outcome.bytes)
                if outcome.shortfall is not None:
                    span.set_attribute("akv.shortfall", outcome.shortfall)

    def end(self) -> None:
        if self._span is not None:
            with _guarded():
                self._span.end()

    def _open(self, sender_trace: str) -> Any:
        api, parent, ticket, links = self._api, self._caller, self._ticket, []
        sender = api.get_current_span(remote := self._codec.extract({_HEADER: sender_trace}))
        if not api.get_current_span(parent).get_span_context().is_valid:
            parent = remote
        elif sender.get_span_context().is_valid:
            links.append(api.Link(sender.get_span_context()))
        self._span = api.get_tracer("akv").start_span(
            f"akv.{self._kind}",
            parent,
            api.SpanKind[_KINDS[self._kind]],
            {"akv.request": ticket.key, "akv.attempt": ticket.attempt, "akv.tokens": ticket.tokens},
            links,
            self._started,
        )
        carrier: dict[str, str] = {}
        self._codec.inject(carrier, api.set_span_in_context(self._span))
        self.header = carrier.get(_HEADER, "")
        return self._span


@contextmanager
def _guarded() -> Iterator[None]:
    """The host's span processors run here, and a faulty one must not stop a release."""
    try:
        yield
    except Exception as error:
        log("warning", "tracing_failed", cause=repr(error))
