"""The sender's end of sessions: welcoming receivers and passing their messages on."""

from akv.copy.orders import Broken, Probed, Slots
from akv.errors import OverloadedError, PeerLostError, ProtocolError, UntrustedPeerError
from akv.planning.peer_plan import PeerPlan
from akv.protocol import wire
from akv.protocol.actions import Dial, Transmit
from akv.protocol.context import CoreContext
from akv.protocol.messages import (
    Batch,
    ByeMessage,
    ClaimMessage,
    ConnectedMessage,
    ConnectMessage,
    Failure,
    FenceMessage,
    FinishMessage,
    GrantMessage,
    Hello,
    Intent,
    Message,
    Packet,
    Profile,
    ReconnectMessage,
    Reject,
    Reset,
    Welcome,
)
from akv.protocol.peers import Peers
from akv.protocol.sender import records
from akv.protocol.sender.records import OutletConnection, RemoteReceiver
from akv.protocol.sender.sends import Sends
from akv.protocol.session import Session, common_paths, refusal
from akv.protocol.states import SessionState
from akv.ticket import Endpoint

_MAX_BACKLOG = 65536  # unacknowledged messages, beside those about open claims


class SenderSessions:
    """All sessions in which this runtime is the sender."""

    def __init__(self, context: CoreContext, peers: Peers, sends: Sends) -> None:
        self.context = context
        self.peers = peers
        self.sends = sends
        self.sessions: dict[str, SenderSession] = {}
        self.greeted: dict[tuple[bytes, str], SenderSession] = {}
        self.connections: dict[int, SenderSession] = {}  # by the id of its connection
        self._goodbye: Failure | None = None

    def on_packet(self, origin: bytes, packet: Packet, version: int) -> None:
        match packet:
            case Hello():
                self._greet(origin, packet, version)
            case Batch() | Reset() if session := self.sessions.get(packet.session):
                if session.origin != origin:
                    self.drop(origin, ProtocolError("it spoke in another peer's session"))
                elif isinstance(packet, Batch):
                    session.on_batch(packet)
                else:
                    session.peer_forgot(
                        Failure.of(PeerLostError, "the receiver has given up on us")
                    )
            case Batch():
                reset = Reset(packet.session, self.context.profile.incarnation)
                self.context.transmit(origin, reset, version)

    def on_other_version(self, origin: bytes, version: int) -> None:
        """Say which versions we speak. A newer caller then tries an older one, if it can."""
        ours = self.context.versions
        if version < ours.oldest:
            cause = ours.refusal(wire.Versions(version, version))
            self.context.warn_rarely("peer_refused", peer=origin.hex(), cause=cause)
        self.context.actions.append(Transmit(origin, wire.encode_versions(ours)))

    def drop(self, origin: bytes, error: ProtocolError) -> None:
        """Close the sessions of a caller that cannot be understood."""
        for session in self.sessions.values():
            if session.origin == origin:
                session.fail(Failure.of(ProtocolError, str(error)))

    def close(self, failure: Failure) -> None:
        self._goodbye = failure
        self.context.defer(lambda session: session.close(failure), list(self.sessions.values()))

    def _greet(self, origin: bytes, hello: Hello, version: int) -> None:
        session = self.greeted.get((origin, hello.nonce))
        if session is None and (failure := self._refusal_of(hello.profile)):
            peer = hello.profile.endpoint
            self.context.warn_rarely("peer_refused", peer=peer, cause=failure.cause)
            self.context.transmit(origin, Reject(hello.nonce, failure), version)
            return
        session = session or SenderSession(self, origin, hello, version)
        welcome = Welcome(hello.nonce, session.name, self.context.profile)
        self.context.transmit(origin, welcome, session.version)
        if self._goodbye is not None:
            session.close(self._goodbye)

    def _refusal_of(self, peer: Profile) -> Failure | None:
        endpoint, limit = Endpoint.parse(peer.endpoint), self.context.settings.max_peers
        if not self.context.trusted.trusts(endpoint):
            cause = f"the receiver, {endpoint.address}, is not among the sender's peers="
            cause += ": list it in that form, or have it advertise= a name that is listed"
            return Failure.of(UntrustedPeerError, cause)
        if self.peers.is_dead(peer.incarnation):
            return Failure.of(PeerLostError, "the sender has been told that this receiver is dead")
        if len(self.sessions) >= limit:
            return Failure.of(OverloadedError, f"the sender has {limit} receivers (max_peers)")
        return None


class SenderSession(Session):
    def __init__(self, owner: SenderSessions, origin: bytes, hello: Hello, version: int) -> None:
        context, peer = owner.context, hello.profile
        super().__init__(context, owner.peers, context.fresh_name(), origin, peer, version)
        self._owner = owner
        self._writes = owner.sends.writes
        self._greeting = origin, hello.nonce
        self._reachable = False  # until its first batch, since it may have left after its hello
        # A refused peer gets a session too, in which it can only decline: that tells our sends why.
        refused = refusal(context.profile, peer)
        if refused:
            context.log("warning", "peer_refused", peer=self.peer, cause=refused.cause)
        self._receiver = RemoteReceiver(
            self, None if refused else PeerPlan(context.profile.layout, peer.layout)
        )
        owner.sessions[self.name] = owner.greeted[self._greeting] = self

    @property
    def settled(self) -> bool:
        return not (self._receiver.writes or self._receiver.claims)

    def on_batch(self, batch: Batch) -> None:
        super().on_batch(batch)
        self._owner.sends.offers.resume(self._receiver)
        if self._channel.backlog > _MAX_BACKLOG + 2 * self._context.settings.max_peer_claims:
            cause = "the peer keeps asking, and acknowledges no answer"
            self.fail(Failure.of(ProtocolError, cause))

    def gateway_opened(self) -> None:
        if (connection := self._receiver.connection) is not None:
            host, request = Endpoint.parse(self.peer).host.strip("[]"), connection.request
            slots = Slots(request.slots_at or connection.theirs.address, self.profile.slot_bytes)
            self._context.actions.append(
                Dial(
                    connection.outlet.id,
                    connection.id,
                    host,
                    request.invitation,
                    request.metadata,
                    slots,
                )
            )

    def gateway_failed(self, error: str) -> None:
        self._give_up(f"it cannot send: {error}")

    def gateway_retired(self) -> None:
        # Only the receiver knows whether its metadata is still current, so it is asked for again.
        if (connection := self._receiver.connection) is not None:
            self.post(ReconnectMessage(connection.number))
            self._disconnect()

    def probed(self, event: Probed) -> None:
        if (connection := self._receiver.connection) is not None:
            connection.landed = True
            self.post(ConnectedMessage.landed(connection.number, event.stage_below, event.network))
            self._probe_landed(connection.ours.name, event.network, role="receiver")

    def broken(self, event: Broken) -> None:
        if event.violation:
            self.fail(Failure.of(ProtocolError, event.cause))
        elif (connection := self._receiver.connection) is not None and connection.landed:
            self.gateway_retired()
        else:
            self._give_up(event.cause)

    def _give_up(self, error: str) -> None:
        """The probe has failed. It is for the receiver to try again, or to try another path."""
        if (connection := self._receiver.connection) is not None:
            self._probe_error = error[:1024]
            self.post(ConnectedMessage(connection.number, self._probe_error))
            self._disconnect()

    def _handle(self, message: Message) -> None:
        if not self.live:
            return  # our goodbye has answered whatever this is
        receiver, sends, is_open = (
            self._receiver,
            self._owner.sends,
            self.state is SessionState.OPEN,
        )
        match message:
            case ConnectMessage() if receiver.plan is not None:
                self._connect(message)
            case ClaimMessage() if is_open or message.intent is Intent.DECLINE:
                sends.on_claim(receiver, message)
            case GrantMessage():
                self._writes.admit(receiver, message)
            case FinishMessage():
                if claim := receiver.claims.get(message.claim):
                    if claim.send is not None:
                        claim.send.moved += message.moved
                    sends.close_claim(claim, None)
            case FenceMessage():
                if claim := receiver.claims.get(message.claim):
                    sends.close_claim(claim, message.failure)
            case ByeMessage():
                self.close(message.failure)
            case _:
                raise ProtocolError(
                    f"the receiver sent {message.__struct_config__.tag} out of turn"
                )

    def _connect(self, request: ConnectMessage) -> None:
        context, name = self._context, request.path
        ours, theirs = context.profile.path(name), self.profile.path(name)
        if not (ours and theirs and name in common_paths(context.profile, self.profile)):
            raise ProtocolError(f"the receiver asked for the path {name!r}, which we cannot use")
        self._disconnect()
        outlet = self._writes.outlets.join(self, context.paths[name])
        connection = OutletConnection(next(context.ids), request, outlet, ours, theirs)
        self._receiver.connection, self._owner.connections[connection.id] = connection, self
        if outlet.usable:
            self.gateway_opened()

    def _disconnect(self) -> None:
        connection, self._receiver.connection = self._receiver.connection, None
        if connection is not None:
            del self._owner.connections[connection.id]
            self._writes.retire(connection)
            self._writes.outlets.leave(self, connection.outlet, connected=connection.landed)

    def _closing(self, failure: Failure, *, recoverable: bool) -> None:
        def end(claim: records.IncomingClaim) -> None:
            if not claim.closed:
                self._owner.sends.close_claim(claim, failure)

        self.post(ByeMessage(failure, self._receiver.admitted))
        self._context.defer(end, list(self._receiver.claims.values()))
        self._disconnect()

    def _forgotten(self) -> None:
        del self._owner.sessions[self.name], self._owner.greeted[self._greeting]
