"""The receiver's sessions: making first contact, staying connected, and passing messages on."""

from dataclasses import dataclass, field

from akv.backends.transport import Network, Revocation
from akv.copy.orders import Broken
from akv.errors import (
    IncompatiblePeerError,
    OverloadedError,
    PeerLostError,
    ProtocolError,
    SourceRestartedError,
    TransportError,
    UntrustedPeerError,
)
from akv.planning.peer_plan import PeerPlan
from akv.protocol.actions import HangUp, Invite
from akv.protocol.context import CoreContext
from akv.protocol.messages import (
    Batch,
    ByeMessage,
    ConnectedMessage,
    ConnectMessage,
    Failure,
    Hello,
    Intent,
    Message,
    NotedMessage,
    OfferMessage,
    Packet,
    ReconnectMessage,
    RefuseMessage,
    Reject,
    ReportMessage,
    Reset,
    Welcome,
    WriteResult,
)
from akv.protocol.peers import Peers
from akv.protocol.receiver.receives import Receives, claim_message
from akv.protocol.receiver.records import InletConnection, OutgoingClaim, RemoteSender
from akv.protocol.reliable import RESEND_AFTER
from akv.protocol.session import Session, common_paths, refusal
from akv.protocol.states import ClaimEvent, ClaimState, SessionState
from akv.protocol.wire import Versions
from akv.ticket import Ticket, endpoints_of

_FIRST_TRIES = 3  # of every path, before first contact fails
_PAUSE = 0.25  # between two such tries
_MOST_TOLD = 1024  # how many tickets are declined at once when a sender is refused
_EXITED = Failure.of(SourceRestartedError, "the source has exited since the ticket was made")


@dataclass(eq=False)
class _Contact:
    """One dialled address. Closing sessions stay listed until their grants are settled."""

    address: str
    nonce: str | None = None  # of the greeting that is being repeated
    version: int = 0  # of that greeting
    current: "ReceiverSession | None" = None
    sessions: dict[str, "ReceiverSession"] = field(default_factory=dict)


class ReceiverSessions:
    """All sessions in which this runtime is the receiver."""

    def __init__(self, context: CoreContext, peers: Peers, receives: Receives) -> None:
        self._context = context
        self._peers = peers
        self._receives = receives
        self._contacts: dict[str, _Contact] = {}
        self.connections: dict[int, ReceiverSession] = {}  # by the number of its connection

    def __len__(self) -> int:
        return len(self._contacts)

    @property
    def sessions(self) -> list["ReceiverSession"]:
        return [
            session for contact in self._contacts.values() for session in contact.sessions.values()
        ]

    def check(self, ticket: Ticket) -> None:
        """Raise if the sources of `ticket` may not be dialled."""
        new = [source for source in endpoints_of(ticket) if source.address not in self._contacts]
        for source in new:
            if not self._context.trusted.trusts(source):
                raise UntrustedPeerError(
                    f"{ticket} names {source.address}, which is not a trusted peer: "
                    "if it should be, add it to this runtime's peers="
                )
        if new and len(self._contacts) + len(new) > (limit := self._context.settings.max_peers):
            raise OverloadedError(f"{ticket}: this would be over {limit} sources (max_peers)")

    def dial(self, claim: OutgoingClaim) -> None:
        """Announce a queued claim, now or when first contact is complete."""
        if claim.closed:
            return
        if self._peers.is_dead(claim.source.incarnation):
            self._receives.end(claim.receive, _EXITED, claim)
            return
        if (contact := self._contacts.get(claim.address)) is None:
            contact = self._contacts[claim.address] = _Contact(claim.address)
        if contact.current is not None and contact.current.live:
            contact.current.announce(claim)
        elif contact.nonce is None:
            contact.nonce, contact.version = (
                self._context.fresh_name(),
                self._context.versions.newest,
            )
            self._greet(contact, contact.nonce)

    def on_packet(self, address: str, packet: Packet, version: int) -> None:
        if (contact := self._contacts.get(address)) is None:
            return
        match packet:
            case Welcome() if (
                packet.nonce == contact.nonce and packet.session not in contact.sessions
            ):
                if not self._peers.is_dead(packet.profile.incarnation):
                    contact.nonce = None
                    contact.current = contact.sessions[packet.session] = ReceiverSession(
                        self._context, self._peers, self._receives, self, address, packet, version
                    )
            case Reject() if packet.nonce == contact.nonce:
                self.refuse_greeting(address, packet.failure)
            case Batch() if packet.session in contact.sessions:
                contact.sessions[packet.session].on_batch(packet)
            case Batch() if contact.nonce is None:  # otherwise it may have overtaken its welcome
                reset = Reset(packet.session, self._context.profile.incarnation)
                self._context.transmit(address, reset, version)
            case Reset() if packet.session in contact.sessions:
                contact.sessions[packet.session].on_reset(packet.incarnation)

    def on_versions(self, address: str, theirs: Versions) -> None:
        """The runtime at `address` has answered that it does not speak our packet's version."""
        if (contact := self._contacts.get(address)) is None:
            return
        for session in contact.sessions.values():
            if not theirs.speaks(session.version):  # so this is another release
                session.on_restart()
        if contact.nonce is None:
            return
        ours = self._context.versions
        if (version := ours.agree(theirs)) is None:
            self.refuse_greeting(address, Failure.of(IncompatiblePeerError, ours.refusal(theirs)))
        elif version != contact.version:
            contact.version = version
            self._context.transmit(address, Hello(contact.nonce, self._context.profile), version)

    def refuse_greeting(self, address: str, failure: Failure) -> None:
        """Fail the claims that wait for first contact with `address`."""
        if (contact := self._contacts.get(address)) is not None and contact.nonce is not None:
            self._receives.fail_all(self._receives.claims_on(address), failure)

    def drop(self, address: str, error: ProtocolError) -> None:
        """Close the session of a source that cannot be understood."""
        if (contact := self._contacts.get(address)) is not None and contact.current is not None:
            contact.current.fail(Failure.of(ProtocolError, str(error)))

    def confirm_dead(self, incarnation: str) -> None:
        """End the claims that still wait to make contact with `incarnation`."""
        for address in self._contacts:
            claims = self._receives.claims_on(address)
            named = [claim for claim in claims if claim.source.incarnation == incarnation]
            self._receives.fail_all(named, _EXITED)

    def close(self, failure: Failure) -> None:
        def close(address: str) -> None:
            if (contact := self._contacts.get(address)) is not None:
                contact.nonce = None
                if contact.current is not None:
                    contact.current.close(failure)
                self._hang_up_if_unused(contact)

        self._context.defer(close, list(self._contacts))

    def forget(self, address: str, session: str) -> None:
        contact = self._contacts[address]
        if contact.sessions.pop(session) is contact.current:
            contact.current = None
        self._hang_up_if_unused(contact)

    def _hang_up_if_unused(self, contact: _Contact) -> None:
        if contact.nonce is None and not contact.sessions:
            del self._contacts[contact.address]
            self._context.actions.append(HangUp(contact.address))

    def _greet(self, contact: _Contact, nonce: str) -> None:
        if contact.nonce != nonce:
            return
        if self._receives.claims_on(contact.address):
            self._context.transmit(
                contact.address, Hello(nonce, self._context.profile), contact.version
            )
            self._context.after(RESEND_AFTER, lambda: self._greet(contact, nonce))
        else:
            contact.nonce = None
            self._hang_up_if_unused(contact)


class ReceiverSession(Session):
    def __init__(
        self,
        context: CoreContext,
        peers: Peers,
        receives: Receives,
        owner: ReceiverSessions,
        address: str,
        welcome: Welcome,
        version: int,
    ) -> None:
        peer = welcome.profile
        super().__init__(context, peers, welcome.session, address, peer, version)
        self._receives = receives
        self._grants = receives.grants
        self._owner = owner
        self._address = address
        self._sender: RemoteSender | None = None
        self._connection: InletConnection | None = None  # the last that we asked for
        self._tried: set[str] = set()  # paths, since a probe last landed or the last pause
        self._tries = 0
        self._unannounced = 0  # claims whose announcement is deferred
        if refused := refusal(peer, context.profile):
            self._refuse(refused)
        else:
            self._sender = RemoteSender(
                self, PeerPlan(peer.layout, context.profile.layout), self._connect
            )
            self._connect()

    @property
    def settled(self) -> bool:
        return self._sender is None or not self._sender.grants

    def announce(self, claim: OutgoingClaim) -> None:
        """Send a claim. Claims keep their order, since the sender matches a rank's tries by it."""
        if self._unannounced:
            self._announce_later([claim])
        else:
            self._announce(claim)

    def on_reset(self, incarnation: str) -> None:
        if incarnation == self.profile.incarnation:
            self.peer_forgot(Failure.of(PeerLostError, "the sender has given up on this receiver"))
            # A sender forgets a session only when its writes are over, though maybe by revocation.
            self._report_from(0, WriteResult.REVOKED)
        else:
            self.on_restart()

    def on_restart(self) -> None:
        """The source has restarted. That proves nothing about the old incarnation's writes."""
        self.peer_forgot(Failure.of(SourceRestartedError, "the source has restarted"))

    def peer_died(self, failure: Failure) -> None:
        super().peer_died(failure)
        self._report_from(0, WriteResult.REVOKED)

    def gateway_opened(self) -> None:
        if (connection := self._connection) is not None:
            self._context.actions.append(Invite(connection.inlet.id, connection.number))

    def invited(self, invitation: bytes) -> None:
        if (connection := self._connection) is None:
            return
        if not self._suits(connection.ours.name):  # watching its process may have failed since
            self._try_another("the sender's exit cannot be seen")
        else:
            name, inlet = connection.ours.name, connection.inlet
            self.post(
                ConnectMessage(connection.number, name, invitation, inlet.metadata, inlet.slots_at)
            )

    def gateway_failed(self, error: str) -> None:
        self._try_another(f"the receiver's transport cannot receive: {error}")

    def gateway_retired(self) -> None:
        self._connect()

    def broken(self, event: Broken) -> None:
        if event.violation:
            self.fail(Failure.of(ProtocolError, event.cause))
        elif self._sender is not None and self._sender.connection is not None:
            self._connect()
        elif self._connection is not None:
            self._connection.broke = True  # the sender's report will give the cause

    def _announce(self, claim: OutgoingClaim) -> None:
        queued = claim.machine.state is ClaimState.QUEUED
        if queued and self._sender is not None and self.state is SessionState.OPEN:
            self._receives.announce(claim, self._sender)

    def _announce_later(self, claims: list[OutgoingClaim]) -> None:
        def announce(claim: OutgoingClaim) -> None:
            self._unannounced -= 1
            self._announce(claim)

        self._unannounced += len(claims)
        self._context.defer(announce, claims)

    def _connect(self) -> None:
        """Open a new connection. Nothing more is granted until its probe has landed."""
        self._disconnect()
        if not self.live:
            return
        self._await_probe()
        context = self._context
        names = filter(self._suits, common_paths(self.profile, context.profile))
        if (name := next((each for each in names if each not in self._tried), None)) is None:
            self._pause()
            return
        ours, theirs = context.profile.path(name), self.profile.path(name)
        assert ours is not None and theirs is not None  # noqa: PT018
        inlet = self._grants.inlets.join(self, context.paths[name])
        self._connection = InletConnection(next(context.ids), inlet, ours, theirs)
        self._owner.connections[self._connection.number] = self
        if inlet.usable:
            self.gateway_opened()

    def _suits(self, name: str) -> bool:
        ours, peer = self._context.profile.path(name), self.peer_state
        if self._context.paths[name].revocation is Revocation.WITH_WRITER:
            return peer.watched and not self._grants.slots[name].lost_to(peer)
        return not (ours and ours.address is None and peer.elsewhere)

    def _try_another(self, error: str) -> None:
        if (connection := self._connection) is not None:
            self._tried.add(connection.ours.name)
            self._probe_error = error
            fields = {"peer": self.peer, "path": connection.ours.name, "cause": error}
            self._context.log("debug" if self._tries else "info", "path_failed", **fields)
            self._connect()

    def _pause(self) -> None:
        """Every path has failed, so wait and try them again. A first contact soon gives up."""
        self._tried, self._tries = set(), self._tries + 1
        if self.state is SessionState.PROBING and self._tries >= _FIRST_TRIES:
            cause = self._probe_error or "none of their common paths suits this sender"
            self.fail(Failure.of(TransportError, cause))
        else:
            self._context.after(_PAUSE, self._connect)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and self._sender is not None:
            connected, self._sender.connection = self._sender.connection is not None, None
            del self._owner.connections[connection.number]
            self._grants.drop(connection)
            self._grants.inlets.leave(self, connection.inlet, connected=connected)

    def _on_connected(
        self, sender: RemoteSender, connection: InletConnection, message: ConnectedMessage
    ) -> None:
        if sender.connection is not None or not connection.inlet.usable:
            raise ProtocolError("the sender sent Connected out of turn")
        if message.error is not None:
            self._try_another(f"the sender's transport cannot reach the receiver: {message.error}")
            return
        if connection.broke or not self._suits(connection.ours.name):
            self._try_another("the connection could not be kept")
            return
        chosen, first = self._context.settings.stage_below, self.state is SessionState.PROBING
        sender.connection = connection
        sender.stage_below = message.stage_below if chosen is None else chosen
        self._tried, self._tries = set(), 0
        network = Network(message.network, message.lanes, message.fallback)
        self._probe_landed(connection.ours.name, network, role="sender")
        if first:
            self._announce_later(self._receives.claims_on(self._address))

    def _refuse(self, failure: Failure) -> None:
        self._context.log("warning", "peer_refused", peer=self.peer, cause=failure.cause)
        # Declining lets our other ranks stop, and tells each send why nobody has taken it.
        for claim in self._receives.claims_on(self._address)[:_MOST_TOLD]:
            if claim.receive.intent in (Intent.TAKE, Intent.DECLINE):
                self.post(claim_message(claim, Intent.DECLINE, failure))
        self.close(failure)

    def _handle(self, message: Message) -> None:
        sender, connection = self._sender, self._connection
        match message:
            case ReportMessage():
                if sender is None or message.grant not in sender.unreported:
                    raise ProtocolError(f"the sender reported grant {message.grant}, not its own")
                self._grants.on_report(sender, message.grant, message.result, message.checksum)
            case ByeMessage():
                # If the sender only gave up on our silence, a new session is worth a try.
                gave_up = message.failure.kind == PeerLostError.__name__
                self.close(message.failure, recoverable=gave_up and self.state is SessionState.OPEN)
                self._report_from(message.admitted, WriteResult.STOPPED)
            case _ if sender is None or not self.live:
                pass  # our goodbye has answered whatever this is
            case ConnectedMessage() | ReconnectMessage():
                if connection is None or message.connection != connection.number:
                    pass  # we have moved on
                elif isinstance(message, ConnectedMessage):
                    self._on_connected(sender, connection, message)
                else:
                    self._connect()
            case NotedMessage() | OfferMessage() | RefuseMessage() if (
                self.state is SessionState.OPEN
            ):
                claim = self._receives.claim(self._address, message.claim)
                if claim and claim.sender is sender:  # otherwise it has ended on this side
                    self._answer(claim, sender, message)
            case _:
                raise ProtocolError(f"the sender sent {message.__struct_config__.tag} out of turn")

    def _answer(
        self,
        claim: OutgoingClaim,
        sender: RemoteSender,
        message: NotedMessage | OfferMessage | RefuseMessage,
    ) -> None:
        match message:
            case NotedMessage():
                self._receives.on_noted(claim)
            case OfferMessage():
                self._receives.on_offer(claim, sender, message)
            case RefuseMessage():
                self._receives.end(claim.receive, message.failure, claim)

    def _report_from(self, first: int, result: WriteResult) -> None:
        """Act as if the sender had reported every unreported grant from `first` on."""
        if (sender := self._sender) is not None:
            for grant in sorted(grant for grant in sender.unreported if grant >= first):
                self._grants.on_report(sender, grant, result)

    def _closing(self, failure: Failure, *, recoverable: bool) -> None:
        def end_or_move(claim: OutgoingClaim) -> None:
            if claim.closed or claim.sender not in (None, self._sender):
                return
            orphaned = self.peer_state.dead and claim.source.incarnation == self.profile.incarnation
            if not recoverable or orphaned or claim.offer is not None or claim.receive.begun:
                self._receives.end(claim.receive, failure, claim)
                return
            if claim.machine.state is ClaimState.WAITING:
                claim.machine.fire(ClaimEvent.SESSION_LOST)
                claim.sender = None
            self._owner.dial(claim)

        self.post(ByeMessage(failure))
        self._disconnect()
        self._context.defer(end_or_move, self._receives.claims_on(self._address))

    def _forgotten(self) -> None:
        # Without a reset, the sender would repeat its reports on grants that we have revoked.
        if self._sender is not None and self._sender.unreported:
            reset = Reset(self.name, self._context.profile.incarnation)
            self._context.transmit(self._address, reset, self.version)
        self._owner.forget(self._address, self.name)
