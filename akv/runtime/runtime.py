"""The runtime's public face: checking a caller's input, leasing pages, and starting transfers."""

import asyncio
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from types import TracebackType
from typing import Any, Self

import numpy as np

from akv.cache.cache import Cache
from akv.cache.layout import Ints
from akv.cache.pages import Pages, check_distinct, page_table
from akv.cache.scope import Scope
from akv.errors import ClosedError, ConfigError, MemoryHeldError, TicketError
from akv.protocol.core import Core
from akv.protocol.messages import Intent
from akv.protocol.request import Held
from akv.registry import Peers
from akv.runtime import payload
from akv.runtime.assembly import Assembly
from akv.runtime.configuration import Configuration
from akv.runtime.driver import Driver
from akv.runtime.ledger import Ledger
from akv.runtime.lifetime import Lifetime
from akv.runtime.log import log
from akv.runtime.transfer import Transfer
from akv.settings import Settings
from akv.ticket import Endpoint, Ticket, is_count

_NO_PAGES = np.empty(0, np.int64)
_HELD_SHOWN = 5


class Runtime:
    """Sends and receives the pages of one cache. Enter it once, with `async with`.

    Call it on the loop that entered it. Bad input raises from the call itself, with nothing leased.
    What a peer has to say arrives as the transfer's outcome.

    Args:
        cache: The pages.
        scope: What they mean. Peers must have an equal scope.
        listen: The control address. Port 0 takes a free one. On a loopback address, the transport
            stays on loopback too.
        advertise: The host that peers should dial, if it is not the one in `listen`.
        key: A secret key file from `akv keygen`. Control messages are then authenticated and
            encrypted. Pages never are.
        peers: Whom to talk to, in either direction: hosts, networks ("10.0.0.0/24"), "*.domain" or
            addresses. A list shares this runtime's key; a mapping gives each its public key. The
            default is loopback.
        insecure: Allow addresses beyond loopback with no key. Whoever can reach a runtime can then
            read and write its cache.
        settings: Limits and deadlines.
        transport: The entry point name of the transport.
        transport_options: Passed to the transport.

    Raises:
        ConfigError: With every problem in the configuration.
        AddressError: `listen` is malformed or, on entry, occupied.
        TransportError: On entry, the transport did not start.
        MemoryHeldError: On exit, some memory is still in doubt. If the body raised, this becomes a
            note on the body's exception instead.
    """

    def __init__(
        self,
        cache: Cache,
        scope: Scope,
        *,
        listen: str = "tcp://127.0.0.1:0",
        advertise: str | None = None,
        key: str | os.PathLike[str] | None = None,
        peers: Peers | None = None,
        insecure: bool = False,
        settings: Settings = Settings(),  # noqa: B008 - it is frozen
        transport: str = "nixl",
        transport_options: Mapping[str, str] | None = None,
    ) -> None:
        config = Configuration(
            cache,
            scope,
            listen=listen,
            advertise=advertise,
            key=key,
            peers=peers,
            insecure=insecure,
            settings=settings,
            transport=transport,
            options=transport_options or {},
        )
        self._assembly = Assembly(config)
        self._cache = cache
        self._settings = settings
        self._ledger = Ledger(cache)
        self._lifetime: Lifetime | None = None

    async def __aenter__(self) -> Self:
        if self._lifetime is not None:
            raise ClosedError("a runtime is entered once: build a new one")
        self._lifetime = Lifetime(self._assembly, self._ledger, self._settings)
        await self._lifetime.started()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._lifetime is not None
        try:
            await self._lifetime.close(0 if raised else self._settings.drain_timeout)
        except asyncio.CancelledError as cancelled:
            raised = cancelled
            raise
        finally:
            error = self._lifetime.error or _still_held(self._lifetime.held)
            if error is not None and raised is not None:
                raised.add_note(f"While akv closed: {error!r}")
        if error is not None and raised is None:
            raise error

    @property
    def endpoint(self) -> str:
        """`address#incarnation`, for tickets. It lets receivers notice a restarted source."""
        return str(self._started())

    @property
    def address(self) -> str:
        """Where peers reach this runtime, as `tcp://host:port`."""
        return self._started().address

    @property
    def digest(self) -> str:
        """The meaning digest: a hash of the scope, dtype and head geometry."""
        return self._assembly.digest

    def send(
        self,
        ticket: Ticket,
        pages: Pages,
        *,
        aux: Any = None,
        receivers: int = 1,
        claim_timeout: float = 60.0,
        timeout: float | None = None,
    ) -> Transfer:
        """Offer pages that hold the ticket's tokens. They must not change until the release.

        The send succeeds if at least one receiver got all that it asked for.

        Args:
            ticket: Names the transfer.
            pages: The page table: entry `i` holds tokens from `i * cache.page_tokens`.
            aux: Any msgspec value of up to 1 MiB. It arrives with the pages or not at all.
            receivers: How many receives may claim this send. Each uses one place, even if it fails
                or declines, so allow 2 for a retry.
            claim_timeout: How long to wait for the next receiver, while none claims or expects it.
            timeout: A deadline for the outcome, whatever the receivers do.

        Raises:
            PageError, TicketError, PayloadError, OverloadedError, ClosedError: Nothing was started.
        """
        driver = self._driver()
        if not is_count(receivers) or receivers < 1:
            raise ConfigError(f"receivers must be an integer of at least 1, not {receivers!r}")
        table = page_table(pages, self._cache._layout, _checked(ticket).tokens)
        admit = partial(
            Core.send,
            ticket=ticket,
            table=table,
            aux=payload.encode(aux),
            receivers=int(receivers),
            claim_timeout=_seconds("claim_timeout", claim_timeout),
            timeout=_deadline(timeout),
        )
        leased = table[self._cache._layout.positions(0, ticket.tokens)]
        return self._start(driver, "send", ticket, admit, leased)

    def receive(
        self, ticket: Ticket, pages: Pages, *, have: int = 0, timeout: float | None = 60.0
    ) -> Transfer:
        """Fill pages with the ticket's tokens. It may start before the send, or its runtime, does.

        On success the pages are released and `Result.aux` is the sender's payload. After a failure
        their contents are undefined, and they may still be written until the release.

        Args:
            ticket: Names the transfer.
            pages: The page table: entry `i` gets tokens from `i * cache.page_tokens`.
            have: How many leading tokens are here already: whole pages, or all tokens. Their
                entries are neither leased nor written, and may be `NO_PAGE`.
            timeout: A deadline for the outcome, or `None` for none.

        Raises:
            PageError, TicketError, UntrustedPeerError, OverloadedError, ClosedError: Nothing was
                started.
        """
        driver = self._driver()
        table = page_table(pages, self._cache._layout, _checked(ticket).tokens, have)
        check_distinct(table)
        admit = partial(
            Core.receive,
            ticket=ticket,
            table=table,
            have=int(have),
            intent=Intent.TAKE,
            timeout=_deadline(timeout),
        )
        leased = table[self._cache._layout.positions(have, ticket.tokens)]
        return self._start(driver, "receive", ticket, admit, leased)

    def expect(self, ticket: Ticket, *, timeout: float | None = 600.0) -> Transfer:
        """Keep the ticket's send from expiring while the request waits in a queue here.

        The offer is renewed until `receive` or `decline` of the same ticket, until `timeout`, or
        until this runtime goes silent. Awaiting is optional: it returns once the source has taken
        note, and raises if the send is already over.
        """
        return self._ask(ticket, Intent.EXPECT, timeout)

    def decline(self, ticket: Ticket, *, timeout: float | None = 60.0) -> Transfer:
        """Give up one receiver's place, so that the sender need not wait for its claim timeout.

        Awaiting is optional: it returns once the source has taken note.
        """
        return self._ask(ticket, Intent.DECLINE, timeout)

    def connect(self, source: str, *, timeout: float | None = 60.0) -> Transfer:
        """Make first contact with a source now, so that the first receive need not.

        Awaiting is optional: it returns once a probe has landed, and raises if the peer is refused.
        """
        ticket = Ticket("first contact", source=source, tokens=0)
        return self._ask(ticket, Intent.CONTACT, timeout)

    def held(self) -> tuple[Held, ...]:
        """List the memory that ended requests have not released, with the proof that each lacks."""
        if self._lifetime is None:
            return ()
        driver = self._lifetime.driver
        return driver.core.held() if driver else self._lifetime.held

    def confirm_dead(self, incarnation: str) -> None:
        """Vouch that a peer's process has exited, so that the memory held for it can come back.

        This is for a supervisor that has seen the exit where akv cannot, as across containers.
        Unreachable, frozen or being killed is not enough: if that process can still run, it can
        write into pages that have been reused. Its open requests fail, and it is not served again.

        Args:
            incarnation: The peer's `endpoint`, as in `Held.peer`, or just the part after its `#`.
        """
        driver, name = self._driver(), str(incarnation).rpartition("#")[2]
        if not re.fullmatch("[0-9a-f]{16}", name):
            raise ConfigError(
                f"{incarnation!r} names no incarnation: pass Held.peer or the peer's endpoint. "
                "An address or a process id may be a live runtime's by now"
            )
        if name == self._started().incarnation:
            raise ConfigError(f"{incarnation!r} is this runtime, which is not dead")
        log("warning", "peer_confirmed_dead", incarnation=name)
        with driver.step() as core:
            core.exited(name, "the peer has been confirmed dead")

    async def drain(self, timeout: float | None = None) -> tuple[Held, ...]:
        """Admit nothing more, let transfers finish, fence the rest, and return what is still held.

        Transfers get `timeout` seconds (by default `Settings.drain_timeout`). Peers then get
        `Settings.fence_timeout` to answer, and revoking takes up to `Settings.rotation_timeout`.
        Late proofs keep releasing memory until the runtime is left, and drain may be called again.
        Cancelling the call does not stop the drain.
        """
        seconds = self._settings.drain_timeout if timeout is None else _seconds("timeout", timeout)
        if self._lifetime is not None:
            await self._lifetime.drain(seconds)
        return self.held()

    def _started(self) -> Endpoint:
        if self._assembly.endpoint is None:
            raise ClosedError("the runtime has not started: enter it with `async with`")
        return self._assembly.endpoint

    def _driver(self) -> Driver:
        self._started()
        assert self._lifetime is not None
        if self._lifetime.driver is None:
            raise ClosedError("the runtime has drained and closed") from self._lifetime.error
        if asyncio._get_running_loop() is not self._lifetime.loop:
            raise RuntimeError("call a runtime only on the loop that entered it")
        return self._lifetime.driver

    def _ask(self, ticket: Ticket, intent: Intent, timeout: float | None) -> Transfer:
        admit = partial(
            Core.receive,
            ticket=_checked(ticket),
            table=_NO_PAGES,
            have=ticket.tokens,
            intent=intent,
            timeout=_deadline(timeout),
        )
        return self._start(self._driver(), intent.name.lower(), ticket, admit, _NO_PAGES)

    def _start(
        self, driver: Driver, kind: str, ticket: Ticket, admit: Callable[..., int], pages: Ints
    ) -> Transfer:
        lender = self._cache._lender
        fired = driver.copier.mark() if len(pages) else None
        lease = lender.lease(pages, writes=kind == "receive")
        with driver.step() as core:
            try:
                number = admit(core, ready=fired is None)
            except Exception:
                lender.release(lease)  # nothing was started, so nothing can have touched the pages
                raise
            transfer = Transfer(ticket, partial(self._cancel, number))
            self._ledger.open(number, kind, transfer, lease)
        if fired is not None:
            driver.await_device(number, fired)
        return transfer

    def _cancel(self, transfer: int) -> None:
        if self._lifetime is not None and self._lifetime.driver is not None:
            with self._driver().step() as core:
                core.cancel(transfer)


def _still_held(held: tuple[Held, ...]) -> MemoryHeldError | None:
    more = [f"and {len(held) - _HELD_SHOWN} more"] if len(held) > _HELD_SHOWN else []
    listed = "; ".join([*map(str, held[:_HELD_SHOWN]), *more])
    return MemoryHeldError(f"the runtime closed with memory in doubt: {listed}") if held else None


def _checked(ticket: Ticket) -> Ticket:
    if not isinstance(ticket, Ticket):
        raise TicketError(f"expected an akv.Ticket, not a {type(ticket).__name__}: see from_dict")
    return ticket


def _seconds(name: str, value: float) -> float:
    if not isinstance(value, Real) or math.isnan(value):
        raise ConfigError(f"{name} must be a number of seconds, not {value!r}")
    return max(0.0, float(value))  # a deadline computed by subtraction may have passed already


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else _seconds("timeout", timeout)
