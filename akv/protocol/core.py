"""The entry point of the protocol. It hands each event to the part that deals with it."""

from collections.abc import Iterable, Sequence
from itertools import islice

from akv.backends.transport import Path
from akv.cache.layout import Tables
from akv.copy import orders
from akv.errors import (
    AkvError,
    ClosedError,
    ProtocolError,
    TransferCancelledError,
)
from akv.outcomes import Held
from akv.protocol import wire
from akv.protocol.actions import Action, Origin
from akv.protocol.context import CoreContext
from akv.protocol.gateways import Gateways
from akv.protocol.messages import Failure, Intent, Profile
from akv.protocol.operator import PeerRow
from akv.protocol.peers import Peers
from akv.protocol.receiver.receives import Receives
from akv.protocol.receiver.records import Grant, ReceiveRequest
from akv.protocol.receiver.sessions import ReceiverSessions
from akv.protocol.request import Request
from akv.protocol.sender.records import SendRequest, Write
from akv.protocol.sender.sends import Sends
from akv.protocol.sender.sessions import SenderSessions
from akv.settings import Settings
from akv.ticket import Ticket
from akv.trust import TrustedPeers

_PER_TURN = 64  # requests that end in one call, so that thousands at once do not stall the loop
_SENDER_CLOSED = Failure.of(ClosedError, "the sender's runtime closed")
_RECEIVER_CLOSED = Failure.of(ClosedError, "the receiver's runtime closed")


class Core:
    """All the protocol state of one runtime.

    The caller sets the time with `at(now)`, gives an event, and then takes actions from
    `next_action()` until there are none. After a burst of events it calls `advance()`, which makes
    grants and starts writes, and then `transmit()`, which batches the messages. It calls
    `fire_timer()` when `deadline` comes.

    No call takes long. If work is left over, `busy` is true, and the caller must call `work()` and
    `advance()` again soon. A transfer's pages must be leased before it starts here, and stay leased
    until its `Release` action. If `send` or `receive` raises and still leaves a new request behind,
    as it may for lack of memory, the caller must stop the core without another `transmit()`.

    Args:
        paths: The paths that the profile lists.
        send_slots: How many slots this runtime gathers into.
    """

    def __init__(
        self,
        profile: Profile,
        settings: Settings,
        trusted: TrustedPeers,
        paths: Sequence[Path],
        send_slots: int,
    ) -> None:
        self._context = context = CoreContext(profile, settings, trusted, paths)
        self._requests: dict[int, Request] = context.requests
        self._peers = Peers(context)
        self._sends = Sends(context, send_slots)
        self._writes = self._sends.writes
        self._sender_sessions = SenderSessions(context, self._peers, self._sends)
        self._receives = Receives(context)
        self._grants, self._scheduler = self._receives.grants, self._receives.scheduler
        self._receiver_sessions = ReceiverSessions(context, self._peers, self._receives)
        self._draining = self._closing = False

    def at(self, now: float) -> "Core":
        self._context.now = now
        return self

    @property
    def has_actions(self) -> bool:
        return bool(self._context.actions)

    def next_action(self) -> Action | None:
        return self._context.actions.popleft() if self._context.actions else None

    def advance(self) -> None:
        self._sends.offers.flush()
        self._scheduler.issue()
        self._grants.flush()
        self._writes.flush()

    def transmit(self) -> None:
        flushes, self._context.flushes = self._context.flushes, {}
        for flush in flushes:
            flush()

    @property
    def deadline(self) -> float:
        return self._context.timers.earliest()

    def fire_timer(self) -> bool:
        """Fire the next timer that is due, and return whether there was one."""
        return self._context.timers.fire_next(self._context.now)

    @property
    def busy(self) -> bool:
        return bool(self._context.deferred or self._sends.offers.busy or self._scheduler.busy)

    def work(self) -> bool:
        """Take the next step of what has been deferred, and return whether there was one."""
        if not (deferred := self._context.deferred):
            return False
        act, items = deferred[0]
        if len(items) == 1:
            deferred.popleft()
        act(items.popleft())  # popping frees each item now, and not with the whole batch
        return True

    # From the host.

    def send(
        self, ticket: Ticket, *, receivers: int, claim_timeout: float, timeout: float | None
    ) -> int:
        """Start a send with nothing ready and return its id, or refuse it with an `AkvError`."""
        self._check_admitting(ticket)
        self._sends.check(ticket)
        send = SendRequest(self._context, ticket, receivers, claim_timeout)
        self._sends.start(send, timeout)
        return send.id

    def offer(
        self,
        transfer: int,
        tables: Tables,
        layers: Iterable[int],
        tokens: int,
        aux: bytes | None,
        trace: str = "",
    ) -> None:
        """Say that the first `tokens` of `layers` may be read. With `aux`, the send is complete.

        `tables` lists the pages of all that is ready, and must agree with every earlier offer.
        """
        if isinstance(send := self._requests.get(transfer), SendRequest) and send.open:
            send.trace = trace
            self._sends.offer(send, tables, layers, tokens, aux)

    def receive(
        self,
        ticket: Ticket,
        tables: Tables,
        *,
        timeout: float | None,
        have: tuple[int, ...] = (),
        intent: Intent = Intent.TAKE,
        ready: bool = True,
        call_number: int = 0,
        checked: bool = False,
        tokens: int | None = None,
        admitted: bool = False,
    ) -> int:
        """Start a receive and return its id, or refuse it with an `AkvError`.

        All ranks of a replica pass the same `call_number` for the same try at a ticket. If `ready`
        is false, no memory is granted until `Core.ready` is called. A receive that is `admitted`
        is part of a fetch that began before any drain, so only `close` refuses it.
        """
        if self._closing or not admitted:
            self._check_admitting(ticket)
        self._receiver_sessions.check(ticket)
        self._receives.check(ticket, intent)
        receive = ReceiveRequest(self._context, ticket, tables, have, intent)
        receive.ready, receive.checked = ready, checked
        if tokens is not None:
            receive.tokens = tokens
        if self._context.profile.replica.size > 1:
            receive.call_number = call_number
        self._receives.start(receive, timeout)
        for claim in list(receive.claims):
            self._receiver_sessions.dial(claim)
        self._receives.supersede(receive)
        return receive.id

    def ready(self, transfer: int) -> None:
        """The device has finished its earlier work on a receive's pages, so they may be granted."""
        if isinstance(receive := self._requests.get(transfer), ReceiveRequest) and receive.open:
            self._receives.ready(receive)

    def is_claimed(self, transfer: int) -> bool:
        """Whether a receive has asked for an open send. It only reads, so any thread may ask."""
        send = self._requests.get(transfer)
        return isinstance(send, SendRequest) and send.open and send.claimed

    def refusal(self, transfer: int) -> AkvError | None:
        """Say why a receiver could not take a send that is still open. Any thread may ask."""
        send = self._requests.get(transfer)
        failure = send.failure if isinstance(send, SendRequest) and send.open else None
        return failure.error(str(send.ticket)) if send and failure else None

    def has_layer(self, transfer: int, layer: int) -> bool:
        """Whether all that an open receive wants of `layer` is in its pages."""
        if isinstance(receive := self._requests.get(transfer), ReceiveRequest) and receive.open:
            return self._receives.has_layer(receive, layer)
        return False

    def cancel(self, transfer: int, failure: Failure | None = None) -> None:
        self._end(
            self._requests.get(transfer),
            failure or Failure.of(TransferCancelledError, "the sender cancelled it"),
            failure or Failure.of(TransferCancelledError, "the receiver cancelled it"),
        )

    def renew(self) -> None:
        """Replace every gateway that has the pages registered, since the cache has been resized.

        The old gateways serve until their successors open. New pages must not be leased until
        `renewed` is true.
        """
        self._grants.inlets.rotate_all()
        self._writes.outlets.rotate_all()

    @property
    def renewed(self) -> bool:
        """Whether every gateway from before the last `renew` has gone."""
        return self._grants.inlets.renewed and self._writes.outlets.renewed

    def drain(self) -> None:
        """Close admission. Open transfers carry on."""
        self._draining = True
        self._sends.drain()
        self._receives.drain(_RECEIVER_CLOSED)

    def close(self) -> bool:
        """After `drain`, fail some of the open transfers. Call it until it returns true.

        Once none is left, it says goodbye to every peer.
        """
        self._closing = True
        still_open = (request for request in self._requests.values() if request.open)
        for request in list(islice(still_open, _PER_TURN)):
            self._end(request, _SENDER_CLOSED, _RECEIVER_CLOSED)
        if self.idle:
            self._sender_sessions.close(_SENDER_CLOSED)
            self._receiver_sessions.close(_RECEIVER_CLOSED)
            self._grants.inlets.stop_serving()
            self._writes.outlets.stop_serving()
        return self.idle

    def repeat_all(self) -> None:
        """Send again every message that has not been acknowledged. This needs no `transmit`."""
        for session in *self._sender_sessions.sessions.values(), *self._receiver_sessions.sessions:
            session.repeat_all()

    @property
    def newest_request(self) -> int | None:
        return next(reversed(self._requests), None)

    @property
    def idle(self) -> bool:
        """Whether every transfer has its outcome."""
        return not len(self._sends) and not len(self._receives)

    @property
    def quiet(self) -> bool:
        """Whether everything is released, and no peer is owed a message."""
        return not (
            self._requests or self._sender_sessions.sessions or len(self._receiver_sessions)
        )

    @property
    def profile(self) -> Profile:
        return self._context.profile

    @property
    def serves_memory(self) -> bool:
        """Whether this core only sends, from a memory tier, beside a runtime's own core."""
        return self._context.serves_memory

    @property
    def rotations(self) -> int:
        return self._context.rotations

    def peers(self) -> list[PeerRow]:
        sides = (
            ("receiver", self._sender_sessions.sessions.values()),
            ("sender", self._receiver_sessions.sessions),
        )
        return [session.row(role) for role, sessions in sides for session in sessions]

    def held(self) -> tuple[Held, ...]:
        pages = filter(None, (request.held() for request in self._context.quarantined))
        return (*pages, *self._writes.slots.held(), *self._grants.held_slots())

    # From the sockets.

    def packet(self, origin: Origin, data: bytes) -> None:
        try:
            version = wire.version_of(data)
            theirs = wire.decode_versions(data) if isinstance(origin, str) else None
            readable = theirs is None and self._context.versions.speaks(version)
            packet = wire.decode(data) if readable else None
        except ProtocolError as error:
            self._unreadable(origin, error)
            return
        except MemoryError:  # the packet counts as lost, and is repeated
            return
        if isinstance(origin, bytes):
            if packet is None:
                self._sender_sessions.on_other_version(origin, version)
            else:
                self._sender_sessions.on_packet(origin, packet, version)
        elif packet is None:
            self._receiver_sessions.on_versions(origin, theirs or wire.Versions(version, version))
        else:
            self._receiver_sessions.on_packet(origin, packet, version)

    def cannot_dial(self, address: str, failure: Failure) -> None:
        self._receiver_sessions.refuse_greeting(address, failure)

    def warn_of(self, peer: str, cause: str) -> None:
        self._context.warn_rarely("peer_refused", peer=peer, cause=cause)

    def exited(self, incarnation: str, cause: str) -> None:
        """There is proof that the process of `incarnation` has exited."""
        self._peers.died(incarnation, cause)
        self._receiver_sessions.confirm_dead(incarnation)

    def set_watched(self, incarnation: str, watched: bool) -> None:
        """Say whether the runtime would see the process of `incarnation` exit."""
        self._peers.set_watched(incarnation, watched)

    # From the gateways and their copy engines.

    def invited(self, connection: int, invitation: bytes) -> None:
        if session := self._receiver_sessions.connections.get(connection):
            session.invited(invitation)

    def copy_event(self, gateway: int, event: orders.Event) -> None:
        receives = gateway in self._grants.inlets
        gateways: Gateways[Grant] | Gateways[Write]
        gateways = self._grants.inlets if receives else self._writes.outlets
        match event:
            case orders.JobEnded() if receives:
                self._grants.on_job_ended(event)
            case orders.JobEnded():
                self._writes.on_job_ended(event)
            case orders.Gathered():
                self._writes.on_gathered(event.job)
            case orders.LayersPlaced():
                self._grants.on_placed(event)
            case orders.Probed():
                if sender := self._sender_sessions.connections.get(event.connection):
                    sender.probed(event)
            case orders.Broken() if receives:
                if receiver := self._receiver_sessions.connections.get(event.connection):
                    receiver.broken(event)
            case orders.Broken():
                self._writes.on_broken(event)
                if sender := self._sender_sessions.connections.get(event.connection):
                    sender.broken(event)
            case orders.Opened():
                gateways.opened(gateway, event)
            case orders.NotOpened():
                gateways.failed(gateway, event.error)
            case orders.Outdated():
                gateways.outdated(gateway, failed=event.failed)
            case orders.Closed():
                gateways.closed(gateway)

    def checksum_taken(self, job: int, checksum: bytes, error: str | None = None) -> None:
        if job in self._writes:
            self._writes.on_checksum(job, checksum, error)
        else:
            self._grants.on_checksum(job, checksum, error)

    def _check_admitting(self, ticket: Ticket) -> None:
        if self._draining:
            raise ClosedError(f"{ticket}: the runtime is draining, and admits nothing more")

    def _end(self, request: Request | None, as_send: Failure, as_receive: Failure) -> None:
        match request:
            case SendRequest():
                self._sends.end(request, as_send)
            case ReceiveRequest():
                self._receives.end(request, as_receive)

    def _unreadable(self, origin: Origin, error: ProtocolError) -> None:
        peer = origin.hex() if isinstance(origin, bytes) else origin
        self._context.warn_rarely("packet_dropped", peer=peer, cause=str(error))
        if isinstance(origin, str):
            self._receiver_sessions.refuse_greeting(origin, Failure.of(ProtocolError, str(error)))
            self._receiver_sessions.drop(origin, error)
        else:
            self._sender_sessions.drop(origin, error)
