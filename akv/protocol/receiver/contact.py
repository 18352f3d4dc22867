"""Making first contact with each source, and finding the session that a packet belongs to."""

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
class _Contact:
    """One dialled address. Closing sessions stay listed until their grants are settled."""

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
        self._contacts: dict[str, _Contact] = {}
        self.connections: dict[int, ReceiverSession] = {}  # by the number of its connection

    def __len__(self) -> int:
        return len(self._contacts)

    @property
    def sessions(self) -> list[ReceiverSession]:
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
