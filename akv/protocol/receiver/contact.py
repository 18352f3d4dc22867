"""Dialling sources: first contact with each, and finding the session that a packet is for."""

from dataclasses import dataclass, field

from akv.errors import (
    IncompatiblePeerError,
    OverloadedError,
    ProtocolError,
    SourceRestartedError,
    UntrustedPeerError,
)
from akv.protocol.actions import HangUp
from akv.protocol.context import CoreContext
from akv.protocol.messages import Batch, Failure, Hello, Packet, Reject, Reset, Welcome
from akv.protocol.peers import Peers
from akv.protocol.receiver.receives import Receives
from akv.protocol.receiver.records import OutgoingClaim
from akv.protocol.receiver.sessions import ReceiverSession
from akv.protocol.reliable import RESEND_AFTER
from akv.protocol.wire import Versions
from akv.ticket import Ticket, endpoints_of

_EXITED = Failure.of(SourceRestartedError, "the source has exited since the ticket was made")


@dataclass(eq=False)
class _Address:
    """One dialled address. Closing sessions stay on it, beside the current one, until settled."""

    address: str
    nonce: str | None = None  # of the greeting that is being repeated
    version: int = 0  # of that greeting
    current: ReceiverSession | None = None
    sessions: dict[str, ReceiverSession] = field(default_factory=dict)


class ReceiverSessions:
    """All sessions in which this runtime is the receiver."""

    def __init__(self, context: CoreContext, peers: Peers, receives: Receives) -> None:
        self._context = context
        self._peers = peers
        self._receives = receives
        self._addresses: dict[str, _Address] = {}
        self.connections: dict[int, ReceiverSession] = {}  # by the number of each one's current

    def __len__(self) -> int:
        return len(self._addresses)

    @property
    def sessions(self) -> list[ReceiverSession]:
        return [session for line in self._addresses.values() for session in line.sessions.values()]

    def check(self, ticket: Ticket) -> None:
        """Raise if the sources of `ticket` may not be dialled."""
        new = [source for source in endpoints_of(ticket) if source.address not in self._addresses]
        for source in new:
            if not self._context.trusted.trusts(source):
                raise UntrustedPeerError(
                    f"{ticket} names {source.address}, which is not a trusted peer: "
                    "if it should be, add it to this runtime's peers="
                )
        if new and len(self._addresses) + len(new) > (limit := self._context.settings.max_peers):
            raise OverloadedError(f"{ticket}: this would be over {limit} sources (max_peers)")

    def dial(self, claim: OutgoingClaim) -> None:
        """Announce a queued claim, now or when first contact is complete."""
        if claim.closed:
            return
        if self._peers.is_dead(claim.source.incarnation):
            self._receives.end(claim.receive, _EXITED, claim)
            return
        if (line := self._addresses.get(claim.address)) is None:
            line = self._addresses[claim.address] = _Address(claim.address)
        if line.current is not None and line.current.live:
            line.current.announce(claim)
        elif line.nonce is None:
            line.nonce, line.version = self._context.fresh_name(), self._context.versions.newest
            self._greet(line, line.nonce)

    def on_packet(self, address: str, packet: Packet, version: int) -> None:
        if (line := self._addresses.get(address)) is None:
            return
        match packet:
            case Welcome() if packet.nonce == line.nonce and packet.session not in line.sessions:
                if not self._peers.is_dead(packet.profile.incarnation):
                    line.nonce = None
                    line.current = line.sessions[packet.session] = ReceiverSession(
                        self._context, self._peers, self._receives, self, address, packet, version
                    )
            case Reject() if packet.nonce == line.nonce:
                self.refuse_greeting(address, packet.failure)
            case Batch() if packet.session in line.sessions:
                line.sessions[packet.session].on_batch(packet)
            case Batch() if line.nonce is None:  # otherwise it may have overtaken its welcome
                reset = Reset(packet.session, self._context.profile.incarnation)
                self._context.transmit(address, reset, version)
            case Reset() if packet.session in line.sessions:
                line.sessions[packet.session].on_reset(packet.incarnation)

    def on_versions(self, address: str, theirs: Versions) -> None:
        """Whatever listens at `address` has had a packet in a version that it does not speak."""
        if (line := self._addresses.get(address)) is None:
            return
        for session in line.sessions.values():
            if not theirs.speaks(session.version):  # so this is another release
                session.on_restart()
        if line.nonce is None:
            return
        ours = self._context.versions
        if (version := ours.agree(theirs)) is None:
            self.refuse_greeting(address, Failure.of(IncompatiblePeerError, ours.refusal(theirs)))
        elif version != line.version:
            line.version = version
            self._context.transmit(address, Hello(line.nonce, self._context.profile), version)

    def refuse_greeting(self, address: str, failure: Failure) -> None:
        """Whatever listens at `address` cannot be spoken to."""
        if (line := self._addresses.get(address)) is not None and line.nonce is not None:
            self._receives.fail_all(self._receives.claims_on(address), failure)

    def drop(self, address: str, error: ProtocolError) -> None:
        """Close the session of a source that cannot be understood."""
        if (line := self._addresses.get(address)) is not None and line.current is not None:
            line.current.fail(Failure.of(ProtocolError, str(error)))

    def confirm_dead(self, incarnation: str) -> None:
        """End the claims that still wait to make contact with `incarnation`."""
        for address in self._addresses:
            claims = self._receives.claims_on(address)
            named = [claim for claim in claims if claim.source.incarnation == incarnation]
            self._receives.fail_all(named, _EXITED)

    def close(self, failure: Failure) -> None:
        def close(address: str) -> None:
            if (line := self._addresses.get(address)) is not None:
                line.nonce = None
                if line.current is not None:
                    line.current.close(failure)
                self._hang_up_if_unused(line)

        self._context.defer(close, list(self._addresses))

    def forget(self, address: str, session: str) -> None:
        line = self._addresses[address]
        if line.sessions.pop(session) is line.current:
            line.current = None
        self._hang_up_if_unused(line)

    def _hang_up_if_unused(self, line: _Address) -> None:
        if line.nonce is None and not line.sessions:
            del self._addresses[line.address]
            self._context.actions.append(HangUp(line.address))

    def _greet(self, line: _Address, nonce: str) -> None:
        if line.nonce != nonce:
            return
        if self._receives.claims_on(line.address):
            self._context.transmit(line.address, Hello(nonce, self._context.profile), line.version)
            self._context.after(RESEND_AFTER, lambda: self._greet(line, nonce))
        else:
            line.nonce = None
            self._hang_up_if_unused(line)
