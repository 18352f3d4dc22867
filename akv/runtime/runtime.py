"""`Runtime`, whose methods are the public API. `lifetime.py` has what is behind them."""

import asyncio
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from akv.cache.cache import Cache
from akv.cache.loops import check_on_loop, on_loop
from akv.cache.pages import Pages
from akv.cache.scope import Scope, digest_of, geometry_of, meaning_of
from akv.errors import ClosedError, ConfigError, MemoryHeldError
from akv.log import log
from akv.outcomes import Held
from akv.prefix.events import Watcher
from akv.prefix.peers.sources import Hint
from akv.prefix.prompt import Prompt
from akv.prefix.stores import Stores
from akv.prefix.upkeep.admin import StoreAdmin
from akv.protocol.messages import Intent
from akv.runtime.configuration import Configuration
from akv.runtime.lifetime import Lifetime
from akv.runtime.load_backends import Routes
from akv.runtime.peers.admission import deadline, seconds
from akv.runtime.ranks.group import Ranks
from akv.runtime.ranks.startup import start_together
from akv.runtime.ranks.verdicts import Agreement, RankReport, Verdict
from akv.runtime.status import answer_operator, statistics_of
from akv.settings import Settings, StoreSettings
from akv.telemetry.statistics import Statistics
from akv.ticket import Ticket
from akv.transfers.stream import Stream
from akv.transfers.transfer import Transfer
from akv.trust import PeerList

_HELD_SHOWN = 5
_STALLED_AFTER = 3.0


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
        key: A secret key file from `akv keygen`, which is read again when it changes. Control
            messages are then authenticated and encrypted. Pages never are.
        peers: Whom to talk to, in either direction: hosts, networks ("10.0.0.0/24"), "*.domain" or
            addresses. A list shares this runtime's key; a mapping gives each its public key, a
            file of them, or a list of either. The default is loopback.
        operators: The public keys, or files of them, that may use `akv status`, `akv store` and
            `akv confirm-dead`. With no `key`, whoever can reach the runtime may.
        insecure: Allow addresses beyond loopback with no key. Whoever can reach a runtime can then
            read and write its cache.
        ranks: The other processes of this engine. All then start or none does, and every error of
            one, even in these arguments, is raised on entry by all.
        settings: Limits and deadlines.
        transport: The entry point name of the transport.
        transport_options: Passed to the transport.
        stores: Where prefixes are kept: directories, URLs or `StoreSettings`, fastest first. A
            `memory://` tier comes first, and any `peer://` entries next.

    Raises:
        ConfigError: With every problem in the configuration.
        AddressError: `listen` is malformed or, on entry, occupied.
        TransportError: On entry, the transport or the control sockets did not start.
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
        peers: PeerList | None = None,
        operators: Sequence[str] = (),
        insecure: bool = False,
        ranks: Ranks | None = None,
        settings: Settings = Settings(),  # noqa: B008 - it is frozen
        transport: str = "nixl",
        transport_options: Mapping[str, str] | None = None,
        stores: Sequence[str | os.PathLike[str] | StoreSettings] = (),
    ) -> None:
        if not isinstance(ranks, Ranks | None):
            raise ConfigError(f"ranks must be an akv.Ranks, not a {type(ranks).__name__}")
        self._ranks, self._settings = ranks, settings
        self._lifetime: Lifetime | None = None
        self._config: Configuration | ConfigError
        self._entered = False
        try:
            self._config = Configuration(
                cache,
                scope,
                listen=listen,
                advertise=advertise,
                key=key,
                peers=peers,
                operators=operators,
                insecure=insecure,
                settings=settings,
                transport=transport,
                options=transport_options or {},
                stores=stores,
            )
        except ConfigError as error:
            if ranks is None:
                raise
            self._config = error  # the others must hear of it, or they would wait for this rank

    async def __aenter__(self) -> Self:
        if self._entered:
            raise ClosedError("a runtime is entered once: build a new one")
        self._entered = True
        if isinstance(self._config, ConfigError):
            assert self._ranks is not None
            await start_together(self._ranks.internals, self._config)  # it raises on every rank
        else:
            self._lifetime = Lifetime(self._config, self._ranks, self._answer_operator)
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
            error = self._lifetime.error or _still_held(self.held())
            if error is not None and raised is not None:
                raised.add_note(f"While akv closed: {error!r}")
        if error is not None and raised is None:
            raise error

    @property
    def endpoint(self) -> str:
        """`address#incarnation`, for tickets. It lets receivers notice a restarted source."""
        return str(self._started().endpoint)

    @property
    def address(self) -> str:
        """Where peers reach this runtime, as `tcp://host:port`."""
        return self._started().endpoint.address

    @property
    def digest(self) -> str:
        """A hash of the scope, dtypes, head geometry and windows. With ranks, it needs a start."""
        if self._ranks is None and isinstance(config := self._config, Configuration):
            return digest_of(meaning_of(config.scope, geometry_of(config.cache.layout)))
        return self._started().digest

    @property
    def sources(self) -> tuple[str, ...]:
        """The endpoints of all the ranks that serve this one's requests: a ticket's `source`."""
        return self._started().replica_ranks.endpoints

    @property
    def catalog(self) -> bytes:
        """Plain data from which a `PrefixLookup` names the entries of all this engine's ranks."""
        return self._started().stores.catalog

    @property
    def stores(self) -> StoreAdmin:
        """The calls that show, verify and remove what this runtime's tiers hold."""
        return self._stores().admin()

    @property
    def routes(self) -> Routes:
        """For each direction and kind of memory, the backends that carry it, in order."""
        return dict(self._started().config.routes)

    @property
    def closed_clean(self) -> bool:
        """Whether it has closed with every backend shut down and every lease returned."""
        return self._lifetime is not None and self._lifetime.clean

    @property
    def failure(self) -> BaseException | None:
        """The error on which it has stopped serving peers, or `None`. Any thread may read it.

        Sends and receives that were open then have failed, and their pages are never released.
        """
        return None if self._lifetime is None else self._lifetime.error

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
            pages: The page table, or one for each group by name. Entry `i` holds the tokens from
                `i * page_tokens`. Entries behind a window are ignored, and may be `NO_PAGE`.
            aux: Any msgspec value of up to 1 MiB. It arrives with the pages or not at all. One rank
                may give it for all: receivers get that of the first source that has one.
            receivers: How many receives may claim this send, counting an engine's ranks as one.
                Each uses one place, even if it fails or declines, so allow 2 for a retry. One that
                could never have taken it, such as a worker with another scope, uses none.
            claim_timeout: How long to wait for the next receiver, while none claims or expects it.
            timeout: A deadline for the outcome, whatever the receivers do.

        Raises:
            PageError, TicketError, PayloadError, OverloadedError, ClosedError: Nothing was started.
        """
        return self._started().peers.admission.send(
            ticket, pages, aux, receivers, claim_timeout, timeout
        )

    def stream(
        self,
        ticket: Ticket,
        *,
        receivers: int = 1,
        claim_timeout: float = 60.0,
        timeout: float | None = None,
    ) -> Stream:
        """Open a send before its pages exist, to `feed` by layer or chunk and then `finish`.

        The arguments are those of `send`.
        """
        return self._started().peers.admission.stream(ticket, receivers, claim_timeout, timeout)

    def receive(
        self,
        ticket: Ticket,
        pages: Pages,
        *,
        have: int | Mapping[str, int] = 0,
        tokens: int | None = None,
        timeout: float | None = 60.0,
        checksum: bool = False,
    ) -> Transfer:
        """Fill pages with the ticket's tokens. It may start before the send, or its runtime, does.

        On success the pages are released and `Result.aux` is the sender's payload. After a failure
        their contents are undefined, and they may still be written until the release.

        Args:
            ticket: Names the transfer.
            pages: The page table, or one for each group by name, as for `send`.
            have: How many leading tokens are here already, in all groups or by name: whole pages
                or all tokens. Their entries are neither leased nor written, and may be `NO_PAGE`.
            tokens: Take only so many leading tokens, for a request that shares just those with the
                sender's. `pages` and `have` are then those of that prefix. It is a `PageError` to
                ask in this way for state, or for tokens that the sender's window has left behind.
            timeout: A deadline for the outcome, or `None` for none.
            checksum: Compare the pages with the sender's, and fail with `ChecksumError` if they
                differ. It reads them once more on each side.

        Raises:
            PageError, TicketError, UntrustedPeerError, OverloadedError, ClosedError: Nothing was
                started.
        """
        return self._started().peers.admission.receive(
            ticket, pages, have, tokens, timeout, bool(checksum)
        )

    def expect(self, ticket: Ticket, *, timeout: float | None = 600.0) -> Transfer:
        """Keep the ticket's send from expiring while the request waits in a queue here.

        The send stays open until `receive` or `decline` is called with the same ticket, until
        `timeout`, or until this runtime goes silent. You need not await the result. If you do, it
        returns once the source has taken note, and raises if the send is already over.
        """
        return self._started().peers.admission.ask(ticket, Intent.EXPECT, timeout)

    def decline(self, ticket: Ticket, *, timeout: float | None = 60.0) -> Transfer:
        """Tell the source that this receiver will not take the send, so that it need not wait.

        You need not await the result. If you do, it returns once the source has taken note.
        """
        return self._started().peers.admission.ask(ticket, Intent.DECLINE, timeout)

    def connect(self, source: str | Sequence[str], *, timeout: float | None = 60.0) -> Transfer:
        """Make first contact with a source now, so that the first receive need not.

        Awaiting is optional: it returns once a probe has landed, and raises if the peer is refused.
        Given all of an engine's `sources`, it also raises if they cannot fill this rank's cache.
        """
        ticket = Ticket("first contact", source=source, tokens=0)  # type: ignore[arg-type]
        return self._started().peers.admission.ask(ticket, Intent.CONTACT, timeout)

    async def lookup(
        self, prompt: Prompt, *, tokens: int | None = None, source: Hint = None
    ) -> int:
        """Return how many leading tokens the stores can serve, for every group and every rank.

        It holds nothing and changes nothing, and one rank may ask for all. The answer is an offer:
        entries may go before they are fetched.

        Args:
            tokens: The most to offer. An engine that needs the last token's logits passes one less
                than the prompt has.
            source: A router's hint: the `address` of any rank of a worker whose memory tier may
                have the prefix. It is asked before the `peer://` entries of `stores`.

        Raises:
            AddressError, UntrustedPeerError: `source` is malformed, or is not among `peers`.
        """
        return await self._stores().lookup(prompt, tokens, source)

    def fetch(
        self,
        prompt: Prompt,
        pages: Pages,
        *,
        tokens: int | None = None,
        have: int = 0,
        timeout: float | None = 30.0,
        source: Hint = None,
    ) -> Transfer:
        """Fill pages from the stores, as far as `tokens`, the page tables and the entries go.

        Nothing that a store does makes it fail. `Result.tokens` says how many leading tokens are in
        the pages, and past those their contents are undefined, a page of state included.
        `Result.shortfall` says why it was cut short, if it was.

        Args:
            tokens: What `lookup` offered. The default is the whole prompt.
            have: How many leading tokens are here already, in whole pages.
            timeout: After this it succeeds with what has arrived, once a running copy has ended,
                and once a peer can no longer write the pages.
            source: The hint that `lookup` was given.

        Raises:
            PageError, ConfigError, AddressError, UntrustedPeerError, ClosedError: Nothing was
                started.
        """
        return self._stores().fetch(prompt, pages, tokens, have, deadline(timeout), source)

    def publish(
        self,
        prompt: Prompt,
        pages: Pages,
        *,
        tokens: int | None = None,
        have: int = 0,
        history: int | None = None,
    ) -> Transfer:
        """Save complete pages in the background. They must not change until the release.

        Entries that a store has are skipped. The pages are released as soon as they are copied,
        before the outcome. One that is dropped succeeds with fewer `Result.tokens`, and
        `Result.shortfall` says why.

        Args:
            tokens: How many of the prompt's are computed. A page of state must hold the state after
                exactly these, and is saved only if they end a page of every group.
            have: How many leading tokens to leave out, as those of earlier chunks.
            history: Pages that are behind a window after this many tokens are left out. The default
                is `tokens`. Pass less if they are still there, to serve shorter prefixes too.

        Raises:
            PageError, ConfigError, ClosedError: Nothing was started.
        """
        return self._stores().publish(prompt, pages, tokens, have, history)

    def watch(self, callback: Watcher) -> Callable[[], None]:
        """Have `callback` told of the pages that each tier stores and removes, for a router.

        It is first told of all that the memory tier has, and of what has been reported of the
        other tiers. It runs on the loop, and must not block. Call the function that this returns
        to stop.
        """
        return self._stores().watch(callback)

    def statistics(self) -> Statistics:
        """Return the counts since the start, and the state now. Any thread may call it.

        Raises:
            TimeoutError: It was called from another thread, and the runtime's loop is stalled.
        """
        lifetime = self._started()
        if on_loop(lifetime.peers.loop) or not lifetime.peers.loop.is_running():
            return statistics_of(lifetime)

        async def read() -> Statistics:
            return statistics_of(lifetime)

        return asyncio.run_coroutine_threadsafe(read(), lifetime.peers.loop).result(_STALLED_AFTER)

    async def agree(self, transfers: Iterable[Transfer]) -> list[Verdict]:
        """Say where each of these transfers stands on all ranks. All ranks get the same answer.

        Every rank of the group must call this equally often, each with the requests of its own
        replica. Keep listing a transfer until its verdict says `released`. A request that has
        failed on one rank, or that one rank has not listed, is ended on the others too. This call
        does not wait for any transfer.

        Raises:
            PeerLostError: A rank has died, or did not call in time. Nothing is known of its pages.
        """
        lifetime = self._started()
        members, rank = lifetime.replica_ranks.members, lifetime.replica_ranks.replica.rank
        unreleased = lifetime.transfers.unreleased() if self._ranks else ()
        agreement = Agreement(transfers, unreleased, members[rank])
        own = agreement.report
        reports = await self._ranks.internals.gather(own, RankReport) if self._ranks else [own]
        return await agreement.verdicts({member: reports[member] for member in members})

    def held(self) -> tuple[Held, ...]:
        """List the memory that ended requests have not released, with the proof that each lacks."""
        return () if self._lifetime is None else self._lifetime.held()

    def confirm_dead(self, incarnation: str) -> None:
        """Vouch that a peer's process has exited, so that the memory held for it can come back.

        Memory comes back without it on every built-in path. It ends the peer's requests sooner.
        Unreachable, frozen or being killed is not enough: if that process can still run, it can
        write into pages that have been reused. Its open requests fail, and it is not served again.

        Args:
            incarnation: The peer's `endpoint`, as in `Held.peer`, or just the part after its `#`.
        """
        lifetime = self._started()
        name = str(incarnation).rpartition("#")[2]
        if not re.fullmatch("[0-9a-f]{16}", name):
            raise ConfigError(
                f"{incarnation!r} names no incarnation: pass Held.peer or the peer's endpoint. "
                "An address or a process id may be a live runtime's by now"
            )
        if any(each.core and each.core.profile.incarnation == name for each in lifetime.services):
            raise ConfigError(f"{incarnation!r} is this runtime, which is not dead")
        log("warning", "peer_confirmed_dead", incarnation=name)
        for service in lifetime.services:
            if service is lifetime.peers or service.serving:
                with service.driver().step() as core:
                    core.exited(name, "the peer has been confirmed dead")

    async def drain(self, timeout: float | None = None) -> tuple[Held, ...]:
        """Admit nothing more, let transfers finish, fence the rest, and return what is still held.

        Transfers get `timeout` seconds (by default `Settings.drain_timeout`). Peers then get
        `Settings.fence_timeout` to answer, and revoking takes up to `Settings.rotation_timeout`.
        Late proofs keep releasing memory until the runtime is left, and drain may be called again.
        Cancelling the call does not stop the drain.
        """
        allowed = self._settings.drain_timeout if timeout is None else seconds("timeout", timeout)
        if self._lifetime is not None:
            await self._lifetime.drain(allowed)
        return self.held()

    def _started(self) -> Lifetime:
        if self._lifetime is None or self._lifetime.peers.core is None:
            raise ClosedError("the runtime has not started: enter it with `async with`")
        return self._lifetime

    def _stores(self) -> Stores:
        check_on_loop((lifetime := self._started()).peers.loop)
        return lifetime.stores

    def _answer_operator(self, request: bytes, reply: Callable[[bytes], None]) -> None:
        answer_operator(self._started(), request, reply, self.confirm_dead)


def _still_held(held: tuple[Held, ...]) -> MemoryHeldError | None:
    more = [f"and {len(held) - _HELD_SHOWN} more"] if len(held) > _HELD_SHOWN else []
    listed = "; ".join([*map(str, held[:_HELD_SHOWN]), *more])
    return MemoryHeldError(f"the runtime closed with memory in doubt: {listed}") if held else None
