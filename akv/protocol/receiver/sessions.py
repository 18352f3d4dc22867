"""The receiver's end of sessions: first contact with each source, and passing its messages on."""

from dataclasses import dataclass, field

from akv.errors import PeerLostError, ProtocolError, SourceRestartedError
from akv.planning.route import Route
from akv.protocol.actions import HangUp
from akv.protocol.context import Context
from akv.protocol.messages import (
    Batch,
    Bye,
    Connect,
    Connected,
    Failure,
    Hello,
    Intent,
    Message,
    Noted,
    Offer,
    Packet,
    Refuse,
    Report,
    Reset,
    Welcome,
)
from akv.protocol.receiver.receives import Receives, wish_of
from akv.protocol.receiver.records import Claim, Outlet
from akv.protocol.session import Session, refusal
from akv.protocol.states import ClaimState, SessionState
from akv.protocol.stream import RESEND_AFTER


@dataclass(eq=False)
class Line:
    """One dialled address. Closing sessions stay on it, beside the current one, until settled."""

    address: str
    nonce: str | None = None  # of the greeting that is being repeated
    current: "ReceiverSession | None" = None
    sessions: dict[str, "ReceiverSession"] = field(default_factory=dict)


class Dialler:
    """All sessions in which this runtime is the receiver."""

    def __init__(self, context: Context, receives: Receives, metadata: bytes) -> None:
        self.context = context
        self.receives = receives
        self.metadata = metadata
        self.lines: dict[str, Line] = {}
        self.probing: set[ReceiverSession] = set()

    def dial(self, claim: Claim) -> None:
        """Announce a queued claim, now or when first contact is complete."""
        address = claim.source.address
        line = self.lines.setdefault(address, Line(address))
        if line.current is not None:
            line.current.announce(claim)
        elif line.nonce is None:
            line.nonce = self.context.fresh_name()
            self._greet(line, line.nonce)

    def claims_on(self, address: str) -> list[Claim]:
        return list(self.receives.claims.get(address, {}).values())

    def on_packet(self, address: str, packet: Packet) -> None:
        if (line := self.lines.get(address)) is None:
            return
        match packet:
            case Welcome() if packet.nonce == line.nonce and packet.session not in line.sessions:
                line.nonce = None
                ReceiverSession(self, line, packet)
            case Batch() if packet.session in line.sessions:
                line.sessions[packet.session].on_batch(packet)
            case Batch() if line.nonce is None:  # otherwise it may have overtaken its welcome
                reset = Reset(packet.session, self.context.profile.incarnation)
                self.context.transmit(address, reset)
            case Reset() if packet.session in line.sessions:
                line.sessions[packet.session].on_reset(packet.incarnation)

    def refuse_greeting(self, address: str, failure: Failure) -> None:
        """Whatever listens at `address` cannot be spoken to."""
        if (line := self.lines.get(address)) is not None and line.nonce is not None:
            for claim in self.claims_on(address):
                self.receives.end(claim.receive, failure, claim)

    def close(self, failure: Failure) -> None:
        for line in list(self.lines.values()):
            line.nonce = None
            if line.current is not None:
                line.current.close(failure)
            self.hang_up_if_unused(line)

    def hang_up_if_unused(self, line: Line) -> None:
        if line.nonce is None and not line.sessions:
            del self.lines[line.address]
            self.context.actions.append(HangUp(line.address))

    def _greet(self, line: Line, nonce: str) -> None:
        if line.nonce != nonce:
            return
        if line.address in self.receives.claims:
            self.context.transmit(line.address, Hello(nonce, self.context.profile))
            self.context.after(2 * RESEND_AFTER, lambda: self._greet(line, nonce))
        else:
            line.nonce = None
            self.hang_up_if_unused(line)


class ReceiverSession(Session):
    def __init__(self, dialler: Dialler, line: Line, welcome: Welcome) -> None:
        context, peer = dialler.context, welcome.profile
        super().__init__(context, welcome.session, line.address, peer)
        self._dialler = dialler
        self._receives = dialler.receives
        self._line = line
        self._outlet: Outlet | None = None
        line.current = line.sessions[self.name] = self
        if refused := refusal(peer, context.profile):
            self._refuse(refused)
        else:
            self._outlet = Outlet(self, Route(peer.layout, context.profile.layout))
            dialler.probing.add(self)
            self.post(Connect(dialler.metadata))

    @property
    def settled(self) -> bool:
        return self._outlet is None or not self._outlet.grants

    def announce(self, claim: Claim) -> None:
        if self._outlet is not None and self.state is SessionState.OPEN:
            self._receives.announce(claim, self._outlet)

    def on_reset(self, incarnation: str) -> None:
        if incarnation == self.profile.incarnation:
            self.disown(Failure.of(PeerLostError, "the sender has given up on this receiver"))
            self._settle_from(0)  # it forgets a session only when no write of it is under way
        else:  # a new incarnation proves nothing about the old one's writes
            self.disown(Failure.of(SourceRestartedError, "the source has restarted"))

    def _refuse(self, failure: Failure) -> None:
        self._context.log("warning", "peer_refused", peer=self.peer, cause=failure.cause)
        for claim in self._dialler.claims_on(self._line.address):
            if claim.receive.intent in (Intent.TAKE, Intent.DECLINE):
                self.post(wish_of(claim, Intent.DECLINE, failure))
        self.close(failure)

    def _handle(self, message: Message) -> None:
        outlet = self._outlet
        match message:
            case Report() if outlet is not None and message.grant in outlet.grants:
                self._receives.on_report(outlet.grants[message.grant], done=message.done)
            case Bye():
                # Giving up on our silence is a verdict on the past: we are evidently here.
                gave_up = message.failure.kind == PeerLostError.__name__
                self.close(message.failure, recoverable=gave_up and self.state is SessionState.OPEN)
                self._settle_from(message.admitted)
            case _ if not self.live:
                pass
            case Connected() if self.state is SessionState.PROBING:
                self._machine.move(SessionState.OPEN)
                self._dialler.probing.remove(self)
                self._context.log("info", "peer_connected", peer=self.peer, role="sender")
                for queued in self._dialler.claims_on(self._line.address):
                    self.announce(queued)
            case Noted() | Offer() | Refuse() if self.state is SessionState.OPEN:
                claim = self._receives.claims.get(self._line.address, {}).get(message.claim)
                if claim is not None:  # otherwise it has ended here, and the sender will hear so
                    self._answer(claim, message)
            case _:
                raise ProtocolError(f"the sender sent {type(message).__name__} out of turn")

    def _answer(self, claim: Claim, message: Noted | Offer | Refuse) -> None:
        match message:
            case Noted():
                self._receives.on_noted(claim)
            case Offer():
                self._receives.on_offer(claim, message)
            case Refuse():
                self._receives.end(claim.receive, message.failure, claim)

    def _settle_from(self, first: int) -> None:
        for grant in list(self._outlet.grants.values()) if self._outlet else ():
            if grant.number >= first:
                self._receives.on_report(grant, done=False)

    def _closing(self, failure: Failure, *, recoverable: bool) -> None:
        self.post(Bye(failure))
        self._line.current = None
        self._dialler.probing.discard(self)
        for claim in self._dialler.claims_on(self._line.address):
            if not recoverable or claim.offer is not None:
                self._receives.end(claim.receive, failure, claim)
                continue
            if claim.machine.state is ClaimState.WAITING:
                claim.machine.move(ClaimState.QUEUED)
                claim.outlet = None
            self._dialler.dial(claim)

    def _forgotten(self) -> None:
        del self._line.sessions[self.name]
        self._dialler.hang_up_if_unused(self._line)
