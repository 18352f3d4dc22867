"""Starting transfers: checking a caller's input, leasing the pages, and telling the core."""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Real

from akv.cache.device import StreamMark, mark
from akv.cache.internals import CacheInternals
from akv.cache.layout import Tables
from akv.cache.leases import Lease
from akv.cache.loops import call_soon
from akv.cache.pages import Pages, check_prefix, destination_tables, source_tables
from akv.errors import ClosedError, ConfigError, PageError, TicketError, TransferCancelledError
from akv.protocol.core import Core
from akv.protocol.messages import Failure, Intent
from akv.runtime.peers.driver import Driver
from akv.ticket import Ticket, is_count
from akv.transfers import payload
from akv.transfers.stream import ReadyPages, Stream
from akv.transfers.table import TransferTable
from akv.transfers.transfer import Transfer

_DROPPED = Failure.of(TransferCancelledError, "its stream was dropped without finish or cancel")


class Admission:
    """Each call starts its transfer, or raises with nothing leased.

    Args:
        driver: Returns the driver, or raises if the runtime cannot be called from here and now.
    """

    def __init__(
        self, cache: CacheInternals, transfers: TransferTable, driver: Callable[[], Driver]
    ) -> None:
        self._cache, self._transfers, self._driver = cache, transfers, driver

    def send(
        self,
        ticket: Ticket,
        pages: Pages,
        aux: object,
        receivers: int,
        claim_timeout: float,
        timeout: float | None,
    ) -> Transfer:
        driver, admit = self._driver(), self._sending(ticket, receivers, claim_timeout, timeout)
        layout = self._cache.layout
        tables = source_tables(pages, layout, ticket.tokens)
        whole = ReadyPages(tables, tables, layout.layers, ticket.tokens, payload.encode(aux))
        marked = self._mark(tables)
        make = partial(self._send, ticket)
        with driver.step():  # one step, so that the offer leaves with it
            transfer, number = self._start(driver, admit, self._lease(tables), make)
            self._offer(driver, number, whole, marked)
        return transfer

    def stream(
        self, ticket: Ticket, receivers: int, claim_timeout: float, timeout: float | None
    ) -> Stream:
        driver, admit = self._driver(), self._sending(ticket, receivers, claim_timeout, timeout)
        send, number = self._start(driver, admit, self._lease(()), partial(self._send, ticket))
        # The stream may be collected on any thread, or in the middle of the core's work.
        cancel = partial(self._cancel_dropped, number)
        on_dropped = partial(call_soon, asyncio.get_running_loop(), cancel)
        feed, claimed = partial(self._feed, number), partial(driver.core.is_claimed, number)
        refusal = partial(driver.core.refusal, number)
        return Stream(send, self._cache.layout, feed, claimed, refusal, on_dropped)

    def receive(
        self,
        ticket: Ticket,
        pages: Pages,
        have: int | Mapping[str, int],
        timeout: float | None,
        checked: bool,
        tokens: int | None,
    ) -> Transfer:
        def make(number: int) -> Transfer:
            cancel, arrived = partial(self._cancel, number), partial(self._has_layer, number)
            return Transfer(ticket, "receive", cancel, layout.layers, arrived, turn)

        turn = self._transfers.turn("receive", _ticket(ticket))
        driver, layout, spaces = self._driver(), self._cache.layout, self._cache.leases.spaces
        if tokens is not None and (not is_count(tokens) or tokens > ticket.tokens):
            raise PageError(f"tokens must be an integer from 0 to {ticket.tokens}, not {tokens!r}")
        tokens = self._checked(ticket).tokens if tokens is None else self._fitting(int(tokens))
        tables, haves = destination_tables(pages, layout, spaces, tokens, have)
        if tokens < ticket.tokens:
            check_prefix(layout, haves, tokens, ticket.tokens)
        marked = self._mark(tables)
        admit = partial(
            Core.receive,
            ticket=ticket,
            tables=tables,
            have=haves,
            intent=Intent.TAKE,
            timeout=deadline(timeout),
            ready=marked is None,
            checked=checked,
            tokens=tokens,
            turn=turn,
        )
        transfer, number = self._start(driver, admit, self._lease(tables, writes=True), make)
        if marked is not None:
            driver.after_device(number, marked, partial(Core.ready, transfer=number))
        return transfer

    def ask(self, ticket: Ticket, intent: Intent, timeout: float | None) -> Transfer:
        """Start an expect, a decline or a first contact. None of them has pages."""

        def make(number: int) -> Transfer:
            return Transfer(ticket, intent.name.lower(), partial(self._cancel, number))

        turn = self._transfers.turn("receive", _ticket(ticket)) if intent is Intent.DECLINE else 0
        driver = self._driver()
        admit = partial(
            Core.receive,
            ticket=_ticket(ticket),
            tables=(),
            have=(),
            intent=intent,
            turn=turn,
            timeout=deadline(timeout),
        )
        return self._start(driver, admit, self._lease(()), make)[0]

    def _sending(
        self, ticket: Ticket, receivers: int, claim_timeout: float, timeout: float | None
    ) -> Callable[[Core], int]:
        if not is_count(receivers) or receivers < 1:
            raise ConfigError(f"receivers must be an integer of at least 1, not {receivers!r}")
        return partial(
            Core.send,
            ticket=self._checked(ticket),
            receivers=int(receivers),
            claim_timeout=seconds("claim_timeout", claim_timeout),
            timeout=deadline(timeout),
        )

    def _send(self, ticket: Ticket, number: int) -> Transfer:
        return Transfer(ticket, "send", partial(self._cancel, number))

    def _start(
        self,
        driver: Driver,
        admit: Callable[[Core], int],
        lease: Lease,
        make: Callable[[int], Transfer],
    ) -> tuple[Transfer, int]:
        with driver.step() as core:
            try:
                number = admit(core)
            except Exception:
                self._cache.leases.release(lease)  # nothing started, so nothing has touched them
                raise
            self._transfers.open(number, transfer := make(number), lease)
        return transfer, number

    def _feed(self, number: int, portion: ReadyPages) -> None:
        marked = self._mark(portion.tables)
        if any(map(len, portion.added)):
            self._transfers.add(number, self._lease(portion.added))
        self._offer(self._driver(), number, portion, marked)

    def _offer(
        self, driver: Driver, number: int, portion: ReadyPages, marked: StreamMark | None
    ) -> None:
        (tables, _, layers, tokens, aux), trace = portion, self._transfers.trace_of(number)
        driver.after_device(
            number, marked, lambda core: core.offer(number, tables, layers, tokens, aux, trace)
        )

    def _mark(self, tables: Tables) -> StreamMark | None:
        return mark(self._cache.device) if any(map(len, tables)) else None

    def _lease(self, tables: Tables, *, writes: bool = False) -> Lease:
        return self._cache.leases.lease(tables, writes=writes)

    def _cancel(self, number: int, failure: Failure | None = None) -> None:
        with suppress(ClosedError), self._driver().step() as core:  # closing ends every transfer
            core.cancel(number, failure)

    def _cancel_dropped(self, number: int) -> None:
        if (entry := self._transfers.entries.get(number)) and not entry.transfer.done():
            entry.log("warning", "stream_dropped", leased_bytes=entry.size)
            self._cancel(number, _DROPPED)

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
