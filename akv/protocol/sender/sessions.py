"""The sender's end of sessions: welcoming receivers and passing their messages on."""

from akv.errors import PeerLostError, ProtocolError, TransportError
from akv.planning.route import Route
from akv.protocol.actions import CloseConnection, OpenConnection
from akv.protocol.context import Context
from akv.protocol.messages import (
    Batch,
    Bye,
    Claim,
    Connect,
    Connected,
    Failure,
    Fence,
    Finish,
    Grant,
    Hello,
    Intent,
    Message,
    Packet,
    Reset,
    Welcome,
)
from akv.protocol.sender.records import Inbox
from akv.protocol.sender.sends import Sends
from akv.protocol.sender.writes import Writes
from akv.protocol.session import Session, refusal
from akv.protocol.states import SessionState


class Listener:
    """All sessions in which this runtime is the sender."""

    def __init__(self, context: Context, sends: Sends, writes: Writes) -> None:
        self.context = context
        self.sends = sends
        self.writes = writes
        self.sessions: dict[str, SenderSession] = {}
        self.greeted: dict[str, SenderSession] = {}
        self._farewell: Failure | None = None

    def on_packet(self, origin: bytes, packet: Packet) -> None:
        match packet:
            case Hello():
                session = self.greeted.get(packet.nonce) or SenderSession(self, origin, packet)
                welcome = Welcome(packet.nonce, session.name, self.context.profile)
                self.context.transmit(origin, welcome)
                if self._farewell is not None:
                    session.close(self._farewell)
            case Batch() if packet.session in self.sessions:
                self.sessions[packet.session].on_batch(packet)
            case Batch():
                reset = Reset(packet.session, self.context.profile.incarnation)
                self.context.transmit(origin, reset)
            case Reset() if packet.session in self.sessions:
                failure = Failure.of(PeerLostError, "the receiver has given up on this sender")
                self.sessions[packet.session].disown(failure)

    def close(self, failure: Failure) -> None:
        self._farewell = failure
        for session in self.sessions.values():
            session.close(failure)


class SenderSession(Session):
    def __init__(self, listener: Listener, origin: bytes, hello: Hello) -> None:
        context, peer = listener.context, hello.profile
        super().__init__(context, context.fresh_name(), origin, peer)
        self._listener = listener
        self._nonce = hello.nonce
        self._connecting = False
        self._has_listener = False  # until its first batch: it may have left after its hello
        # A refused peer gets a session too, in which it can only decline: that tells our sends why.
        refused = refusal(context.profile, peer)
        if refused:
            context.log("warning", "peer_refused", peer=self.peer, cause=refused.cause)
        self._inbox = Inbox(self, None if refused else Route(context.profile.layout, peer.layout))
        listener.sessions[self.name] = listener.greeted[hello.nonce] = self

    @property
    def settled(self) -> bool:
        return not self._inbox.writes

    def connected(self, error: str | None) -> None:
        if error is not None:
            cause = f"the sender's transport cannot reach the receiver: {error}"
            self.fail(Failure.of(TransportError, cause))
        elif self.live:
            self._machine.move(SessionState.OPEN)
            self._context.log("info", "peer_connected", peer=self.peer, role="receiver")
            self.post(Connected())

    def _handle(self, message: Message) -> None:
        if not self.live:
            return  # our goodbye has answered whatever this is
        inbox, sends, is_open = self._inbox, self._listener.sends, self.state is SessionState.OPEN
        match message:
            case Connect() if inbox.route is not None and not self._connecting:
                self._connecting = True
                self._context.actions.append(OpenConnection(self.name, message.metadata))
            case Claim() if is_open or message.intent is Intent.DECLINE:
                sends.on_claim(inbox, message)
            case Grant():
                self._listener.writes.admit(inbox, message)
            case Finish():
                if claim := inbox.claims.get(message.claim):
                    sends.close_claim(claim, None)
            case Fence():
                if claim := inbox.claims.get(message.claim):
                    sends.close_claim(claim, message.failure)
            case Bye():
                self.close(message.failure)
            case _:
                raise ProtocolError(f"the receiver sent {type(message).__name__} out of turn")

    def _closing(self, failure: Failure, *, recoverable: bool) -> None:
        self.post(Bye(failure, self._inbox.admitted))
        for claim in list(self._inbox.claims.values()):
            if not claim.closed:  # closing one can end a send, and with it another
                self._listener.sends.close_claim(claim, failure)

    def _forgotten(self) -> None:
        del self._listener.sessions[self.name], self._listener.greeted[self._nonce]
        if self._connecting:
            self._context.actions.append(CloseConnection(self.name))
