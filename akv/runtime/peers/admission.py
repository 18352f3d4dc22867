"""Starting sends and receives: checking the input, leasing the pages, and telling the core."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real

from akv.cache.device import StreamMark, mark, wait_for
from akv.cache.layout import Tables
from akv.cache.leases import Lease
from akv.cache.loops import call_soon
from akv.cache.pages import Pages, check_prefix, destination_tables, source_tables
from akv.errors import (
    ClosedError,
    ConfigError,
    PageError,
    TicketError,
    TransferCancelledError,
    TransportError,
    error_text,
)
from akv.prefix.job import StoreJob
from akv.protocol.core import Core
from akv.protocol.messages import Failure, Intent
from akv.runtime.peers.driver import Driver
from akv.ticket import Ticket, is_count
from akv.transfers import payload
from akv.transfers.stream import ReadyPages, Stream
from akv.transfers.table import TransferRecord, TransferTable
from akv.transfers.transfer import Transfer

_DROPPED = Failure.of(TransferCancelledError, "its stream was dropped without finish or cancel")


_FOR_FETCH = "peer_fetch"  # the kind of such a receive in statistics and logs

_Event = Callable[[Core], None]


class Admission:
    """Each call starts its transfer, or raises with nothing leased.

    Args:
        driver: Returns the driver, or raises if the runtime is closed or this is not its loop.
        checked: Every receive compares checksums.
    """

    def __init__(
        self, transfers: TransferTable, driver: Callable[[], Driver], *, checked: bool
    ) -> None:
        self._checked_always = checked
        self._cache, self._transfers, self._driver = transfers.cache, transfers, driver
        # For each transfer, the events that are waiting for work on the device, in order.
        self._waiting: dict[int, deque[tuple[StreamMark | None, _Event]]] = {}

    def send(
        self,
        ticket: Ticket,
        pages: Pages,
        aux: object,
        receivers: int,
        claim_timeout: float,
        timeout: float | None,
    ) -> Transfer:
        driver, start = self._driver(), self._sending(ticket, receivers, claim_timeout, timeout)
        layout = self._cache.layout
        tables = source_tables(pages, layout, ticket.tokens)
        whole = ReadyPages(tables, tables, layout.layers, ticket.tokens, payload.encode(aux))
        marked = self._mark(tables)
        with driver.step() as core:  # one step, so that the offer leaves together with the send
            record = start(core, tables)
            self._offer(driver, record, whole, marked)
        return Transfer(record)

    def stream(
        self, ticket: Ticket, receivers: int, claim_timeout: float, timeout: float | None
    ) -> Stream:
        driver, start = self._driver(), self._sending(ticket, receivers, claim_timeout, timeout)
        with driver.step() as core:
            record = start(core, ())
        # The stream may be collected on any thread, or in the middle of the core's work.
        cancel = partial(self._cancel_dropped, record)
        return Stream(
            record,
            self._cache.layout,
            offer=partial(self._feed, record),
            claimed=partial(core.is_claimed, record.number),
            refusal=partial(core.refusal, record.number),
            on_dropped=partial(call_soon, asyncio.get_running_loop(), cancel),
        )

    def receive(
        self,
        ticket: Ticket,
        pages: Pages,
        have: int | Mapping[str, int],
        tokens: int | None,
        timeout: float | None,
        checked: bool,
    ) -> Transfer:
        call_number = self._transfers.count_call("receive", _ticket(ticket))
        driver, layout, spaces = self._driver(), self._cache.layout, self._cache.leases.spaces
        if tokens is not None and (not is_count(tokens) or tokens > ticket.tokens):
            raise PageError(f"tokens must be an integer from 0 to {ticket.tokens}, not {tokens!r}")
        tokens = self._checked(ticket).tokens if tokens is None else self._fitting(int(tokens))
        tables, haves = destination_tables(pages, layout, spaces, tokens, have)
        if tokens < ticket.tokens:
            check_prefix(layout, haves, tokens, ticket.tokens)
        marked, timeout = self._mark(tables), deadline(timeout)
        with driver.step() as core:
            with self._transfers.leasing("receive", tables) as lease:
                number = core.receive(
                    ticket,
                    tables,
                    have=haves,
                    timeout=timeout,
                    ready=marked is None,
                    call_number=call_number,
                    checked=checked or self._checked_always,
                    tokens=tokens,
                )
            record = self._add(number, "receive", ticket, lease, call_number)
        if marked is not None:
            self._after_device(driver, number, marked, lambda core: core.ready(number))
        return Transfer(record, layout.layers, partial(self._has_layer, number))

    def receive_for(
        self, job: StoreJob, ticket: Ticket, have: int, timeout: float
    ) -> TransferRecord:
        """Start a receive into pages that a fetch has leased. It keeps them until the release."""
        layout, spaces = self._cache.layout, self._cache.leases.spaces
        pages = {group.name: table for group, table in zip(layout.groups, job.tables, strict=True)}
        tables, haves = destination_tables(pages, layout, spaces, ticket.tokens, have)
        with self._driver().step() as core:
            with job.accessing() as follow, self._transfers.leasing(_FOR_FETCH, ()) as lease:
                number = core.receive(
                    ticket,
                    tables,
                    have=haves,
                    timeout=timeout,
                    checked=self._checked_always,
                    admitted=True,
                )
            follow(record := self._add(number, _FOR_FETCH, ticket, lease))
            record.borrowed_bytes = layout.size(tables)
        return record

    def ask(self, ticket: Ticket, intent: Intent, timeout: float | None) -> Transfer:
        """Start an expect, a decline or a first contact. None of them has pages."""
        kind, declines = intent.name.lower(), intent is Intent.DECLINE
        call = self._transfers.count_call("receive", _ticket(ticket)) if declines else 0
        driver, ticket, timeout = self._driver(), _ticket(ticket), deadline(timeout)
        with driver.step() as core:
            with self._transfers.leasing(kind, ()) as lease:
                number = core.receive(ticket, (), intent=intent, timeout=timeout, call_number=call)
            return Transfer(self._add(number, kind, ticket, lease))

    def _sending(
        self, ticket: Ticket, receivers: int, claim_timeout: float, timeout: float | None
    ) -> Callable[[Core, Tables], TransferRecord]:
        """Check the options of a send or a stream, and return a function that starts it."""
        if not is_count(receivers) or receivers < 1:
            raise ConfigError(f"receivers must be an integer of at least 1, not {receivers!r}")
        self._checked(ticket)
        wait, timeout = seconds("claim_timeout", claim_timeout), deadline(timeout)

        def start(core: Core, tables: Tables) -> TransferRecord:
            with self._transfers.leasing("send", tables) as lease:
                number = core.send(
                    ticket, receivers=int(receivers), claim_timeout=wait, timeout=timeout
                )
            return self._add(number, "send", ticket, lease)

        return start

    def _add(
        self, number: int, kind: str, ticket: Ticket, lease: Lease, call_number: int = 0
    ) -> TransferRecord:
        record = self._transfers.add(number, kind, ticket, lease, call_number)
        record.cancel = partial(self._cancel, number)
        return record

    def _feed(self, record: TransferRecord, ready: ReadyPages) -> None:
        marked = self._mark(ready.tables)
        if any(map(len, ready.added)):
            record.extend(ready.added)
        self._offer(self._driver(), record, ready, marked)

    def _offer(
        self, driver: Driver, record: TransferRecord, ready: ReadyPages, marked: StreamMark | None
    ) -> None:
        (tables, _, layers, tokens, aux), number = ready, record.number
        trace = record.observer.trace.header if record.observer.trace else ""
        self._after_device(
            driver,
            number,
            marked,
            lambda core: core.offer(number, tables, layers, tokens, aux, trace),
        )

    def _mark(self, tables: Tables) -> StreamMark | None:
        return mark(self._cache.device) if any(map(len, tables)) else None

    def _after_device(
        self, driver: Driver, number: int, marked: StreamMark | None, event: _Event
    ) -> None:
        """Give the core `event` once the device has passed `marked`, and after earlier events."""
        if number in self._waiting:
            self._waiting[number].append((marked, event))
        elif marked is not None:
            self._waiting[number] = deque([(marked, event)])
            driver.spawn(partial(self._await_device, driver, number))
        else:
            with driver.step() as core:
                event(core)

    async def _await_device(self, driver: Driver, number: int) -> None:
        waiting = self._waiting[number]
        while waiting:
            marked, event = waiting.popleft()
            try:
                await wait_for(marked)
            except Exception as error:
                cause = f"the device's work on its pages could not be awaited: {error_text(error)}"
                with driver.step() as core:
                    core.cancel(number, Failure.of(TransportError, cause))
                break
            with driver.step() as core:
                event(core)
        del self._waiting[number]

    def _cancel(self, number: int, failure: Failure | None = None) -> None:
        with suppress(ClosedError), self._driver().step() as core:  # closing ends every transfer
            core.cancel(number, failure)

    def _cancel_dropped(self, record: TransferRecord) -> None:
        if record.cancel is not None:
            record.observer.log("warning", "stream_dropped", leased_bytes=record.leased_bytes)
            record.cancel(_DROPPED)

    def _has_layer(self, number: int, layer: int) -> bool:
        with suppress(ClosedError):
            return self._driver().core.has_layer(number, layer)
        return False

    def _checked(self, ticket: Ticket) -> Ticket:
        limit = self._cache.max_tokens
        if _ticket(ticket).tokens > (math.inf if limit is None else limit):
            raise TicketError(f"{ticket} has {ticket.tokens} tokens, and max_tokens is {limit}")
        return ticket

    def _fitting(self, tokens: int) -> int:
        if (limit := self._cache.max_tokens) is not None and tokens > limit:
            raise PageError(f"tokens is {tokens}, and max_tokens is {limit}")
        return tokens


def seconds(name: str, value: float) -> float:
    if not isinstance(value, (float, int, Real)) or math.isnan(value):
        raise ConfigError(f"{name} must be a number of seconds, not {value!r}")
    return max(0.0, float(value))  # a deadline computed by subtraction may have passed already


def deadline(timeout: float | None) -> float | None:
    return None if timeout is None else seconds("timeout", timeout)


def _ticket(ticket: Ticket) -> Ticket:
    if not isinstance(ticket, Ticket):
        raise TicketError(f"expected an akv.Ticket, not a {type(ticket).__name__}: see from_dict")
    return ticket
