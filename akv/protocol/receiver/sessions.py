"""The receiver's end of a session: keeping it connected, and passing its messages on."""

from typing import Protocol

from akv.errors import PeerLostError, ProtocolError, SourceRestartedError, TransportError
from akv.planning.route import Route
from akv.protocol.context import Context
from akv.protocol.messages import (
    Bye,
    Connect,
    Connected,
    Failure,
    Fate,
    Intent,
    Message,
    Noted,
    Offer,
    Reconnect,
    Refuse,
    Report,
    Welcome,
)
from akv.protocol.peers import Peers
from akv.protocol.receiver.receives import Receives, wish_of
from akv.protocol.receiver.records import Claim, Connection, Feed, copies, revokes
from akv.protocol.session import Session, refusal
from akv.protocol.states import ClaimState, SessionState


class Owner(Protocol):
    """The dialler."""

    def dial(self, claim: Claim) -> None: ...

    def forget(self, address: str, session: str) -> None: ...


class ReceiverSession(Session):
    def __init__(
        self,
        context: Context,
        peers: Peers,
        receives: Receives,
        owner: Owner,
        address: str,
        welcome: Welcome,
    ) -> None:
        peer = welcome.profile
        super().__init__(context, peers, welcome.session, address, peer)
        self._receives = receives
        self._grants = receives.grants
        self._owner = owner
        self._address = address
        self._feed: Feed | None = None
        self._connection: Connection | None = None  # the last that we asked for
        if refused := refusal(peer, context.profile):
            self._refuse(refused)
        else:
            self._feed = Feed(self, Route(peer.layout, context.profile.layout))
            self._connect()

    @property
    def settled(self) -> bool:
        return self._feed is None or not self._feed.grants

    def announce(self, claim: Claim) -> None:
        if self._feed is not None and self.state is SessionState.OPEN and not claim.closed:
            self._receives.announce(claim, self._feed)

    def on_reset(self, incarnation: str) -> None:
        if incarnation == self.profile.incarnation:
            self.disown(Failure.of(PeerLostError, "the sender has given up on this receiver"))
            # It forgets a session only when every write is over, but some may have been revoked.
            self._report_from(0, Fate.REVOKED)
        else:  # a new incarnation proves nothing about the old one's writes
            self.disown(Failure.of(SourceRestartedError, "the source has restarted"))

    def peer_died(self, failure: Failure) -> None:
        super().peer_died(failure)
        self._report_from(0, Fate.REVOKED)

    def gateway_opened(self) -> None:
        if (connection := self._connection) is not None:
            self.post(Connect(connection.number, connection.inlet.metadata))
            self._grants.count_probes(connection.inlet, 0)  # so that it is told what to expect

    def gateway_failed(self, error: str) -> None:
        self.fail(Failure.of(TransportError, f"the receiver's transport cannot receive: {error}"))

    def gateway_retired(self) -> None:
        self._connect()

    def _connect(self) -> None:
        """Grant nothing more until a probe has landed in an inlet that is still open."""
        self._disconnect()
        inlet = self._grants.inlets.join(self)
        self._connection = Connection(next(self._context.ids), inlet)
        self._grants.count_probes(inlet, 1)
        self._await_probe()
        if inlet.usable:
            self.gateway_opened()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None and self._feed is not None:
            if not (connected := self._feed.connection is not None):
                self._grants.count_probes(connection.inlet, -1)
            self._feed.connection = None
            self._grants.inlets.leave(self, connection.inlet, connected=connected)

    def _on_connected(self, feed: Feed, connection: Connection, error: str | None) -> None:
        if feed.connection is not None or not connection.inlet.usable:
            raise ProtocolError("the sender sent Connected out of turn")
        if error is not None:
            cause = f"the sender's transport cannot reach the receiver: {error}"
            self.fail(Failure.of(TransportError, cause))
            return
        feed.connection, feed.revocable = connection, revokes(connection.inlet, self.counterpart)
        feed.copies = copies(connection.inlet, self.counterpart)
        self._grants.count_probes(connection.inlet, -1)
        self._probe_landed()
        if self.state is SessionState.PROBING:
            self._open(role="sender")
            for queued in self._receives.claims_on(self._address):
                self.announce(queued)

    def _refuse(self, failure: Failure) -> None:
        self._context.log("warning", "peer_refused", peer=self.peer, cause=failure.cause)
        for claim in self._receives.claims_on(self._address):
            if claim.receive.intent in (Intent.TAKE, Intent.DECLINE):
                self.post(wish_of(claim, Intent.DECLINE, failure))
        self.close(failure)

    def _handle(self, message: Message) -> None:
        feed, connection = self._feed, self._connection
        match message:
            case Report():
                if feed is None or message.grant not in feed.unreported:
                    raise ProtocolError(f"the sender reported grant {message.grant}, not its own")
                self._receives.on_report(feed, message.grant, message.fate, message.checksum)
            case Bye():
                # Giving up on our silence is a verdict on the past: we are evidently here.
                gave_up = message.failure.kind == PeerLostError.__name__
                self.close(message.failure, recoverable=gave_up and self.state is SessionState.OPEN)
                self._report_from(message.admitted, Fate.NOT_SUBMITTED)
            case _ if feed is None or connection is None:
                pass  # our goodbye has answered whatever this is
            case Connected() | Reconnect() if message.connection != connection.number:
                pass  # we have moved on
            case Connected():
                self._on_connected(feed, connection, message.error)
            case Reconnect():
                self._connect()
            case Noted() | Offer() | Refuse() if self.state is SessionState.OPEN:
                claim = self._receives.claim(self._address, message.claim)
                if claim is not None:  # otherwise it has ended here, and the sender will hear so
                    self._answer(claim, feed, message)
            case _:
                raise ProtocolError(f"the sender sent {type(message).__name__} out of turn")

    def _answer(self, claim: Claim, feed: Feed, message: Noted | Offer | Refuse) -> None:
        match message:
            case Noted():
                self._receives.on_noted(claim)
            case Offer():
                self._receives.on_offer(claim, feed, message)
            case Refuse():
                self._receives.end(claim.receive, message.failure, claim)

    def _report_from(self, first: int, fate: Fate) -> None:
        if (feed := self._feed) is not None:
            for grant in sorted(grant for grant in feed.unreported if grant >= first):
                self._receives.on_report(feed, grant, fate)

    def _closing(self, failure: Failure, *, recoverable: bool) -> None:
        self.post(Bye(failure))
        self._disconnect()
        for claim in self._receives.claims_on(self._address):
            orphaned = (
                self.counterpart.dead and claim.source.incarnation == self.profile.incarnation
            )
            if not recoverable or orphaned or claim.offer is not None or claim.receive.begun:
                self._receives.end(claim.receive, failure, claim)
                continue
            if claim.machine.state is ClaimState.WAITING:
                claim.machine.move(ClaimState.QUEUED)
                claim.feed = None
            self._owner.dial(claim)

    def _forgotten(self) -> None:
        self._owner.forget(self._address, self.name)
