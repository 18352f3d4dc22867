"""Admitting sends, matching them with claims in either order, and ending them."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from akv.cache.layout import Tables
from akv.errors import (
    ClosedError,
    DeclinedError,
    OverloadedError,
    ProtocolError,
    SourceRestartedError,
    TicketExpiredError,
    TicketInUseError,
    TicketMismatchError,
    TransferCancelledError,
    TransferTimeoutError,
)
from akv.protocol import messages
from akv.protocol.context import CoreContext
from akv.protocol.messages import Failure, Intent, NotedMessage, RefuseMessage, Replica
from akv.protocol.sender.offers import OfferScheduler
from akv.protocol.sender.receivers import ReceiverGroup
from akv.protocol.sender.records import IncomingClaim, RemoteReceiver, SendRequest
from akv.protocol.sender.writes import Writes
from akv.protocol.states import ClaimEvent
from akv.ticket import Ticket, TicketId, endpoints_of, id_of

_KEPT_DECLINES = 64  # for one send that has not started
_IDLE_STREAM = 600.0  # seconds
_DECLINED = Failure.of(DeclinedError, "the receiver declined it")
_DRAINING = Failure.of(ClosedError, "the sender is draining, and has no such send")
_QUOTA_USED = Failure.of(
    TicketInUseError, "the ticket is already in use by as many receivers as its send allows"
)
_SKIPPED = Failure.of(TransferCancelledError, "a rank of the receiver gave it up before the send")
_USED_UP = Failure.of(TicketExpiredError, "the ticket has expired: its send is over")


class _DeclinedClaim(NamedTuple):
    """A decline. It may come before its send, and outlive its session."""

    message: messages.ClaimMessage
    replica: Replica
    peer: str


class Sends:
    """The open sends, and the claims that wait for a send that has not started yet."""

    def __init__(self, context: CoreContext, slots: int) -> None:
        self._context = context
        self.writes = Writes(context, slots, partial(self.close_claim, refuse=True))
        self.offers = OfferScheduler(self.writes)
        self._open: dict[TicketId, SendRequest] = {}
        self._early: dict[TicketId, dict[IncomingClaim, None]] = {}
        self._unmatched = 0  # claims in `_early`
        # Both are bounded. Forgetting an entry only turns a prompt failure into a timeout.
        self._ended: OrderedDict[TicketId, Failure] = OrderedDict()
        self._declined: OrderedDict[TicketId, list[_DeclinedClaim]] = OrderedDict()
        self._draining = False

    def __len__(self) -> int:
        return len(self._open)

    def check(self, ticket: Ticket) -> None:
        """Raise if `ticket` cannot be sent now."""
        profile, limit = self._context.profile, self._context.settings.max_sends
        named = [endpoint.incarnation for endpoint in endpoints_of(ticket)]
        if None not in named and profile.incarnation not in named:
            raise SourceRestartedError(
                f"{ticket} names {ticket.source} as its source, and this runtime is "
                f"{profile.endpoint}: it is for another worker, or from before a restart"
            )
        if id_of(ticket) in self._open:
            raise TicketInUseError(f"{ticket} is already in use by an open send")
        if id_of(ticket) in self._ended:
            raise TicketExpiredError(f"{ticket} has been sent before: use a new attempt")
        if len(self._open) >= limit:
            raise OverloadedError(f"{ticket}: {limit} sends are open already (max_sends)")

    def start(self, send: SendRequest, timeout: float | None) -> None:
        ticket_id = id_of(send.ticket)
        self._open[ticket_id] = send
        if timeout is not None:
            failure = Failure.of(TransferTimeoutError, f"the send timed out after {timeout:g} s")
            send.deadline = self._context.after(timeout, lambda: self.end(send, failure))
        for claim in self._early.pop(ticket_id, {}):
            self._unmatched -= 1
            if claim.receiver.session.live:  # otherwise the claim is about to be closed
                self._attach(send, claim)
        for refusal in self._declined.pop(ticket_id, ()):
            self._decline(send, refusal)
        self._end_or_wait(send)

    def offer(
        self,
        send: SendRequest,
        tables: Tables,
        layers: Iterable[int],
        tokens: int,
        aux: bytes | None,
    ) -> None:
        send.ready = send.ready or dict.fromkeys(self._context.profile.layout.layers, 0)
        send.ready.update((layer, max(send.ready[layer], tokens)) for layer in layers)
        if tables is not send.tables:
            send.tables, send.runs = tables, None
        send.aux, send.fed_at = aux, self._context.now
        if aux is None and send.idle_timer is None:
            self._check_idle(send)
        for claim in send.claims:
            if claim.takes:
                self.offers.owe(claim)
        self._end_or_wait(send)

    def on_claim(self, receiver: RemoteReceiver, message: messages.ClaimMessage) -> None:
        if message.claim in receiver.claims:
            raise ProtocolError(f"claim {message.claim} is open already")
        claim = IncomingClaim(receiver, message)
        if message.early is not None:
            self.writes.park(claim, message.early)
        if failure := self._refusal_of(claim):
            receiver.session.post(RefuseMessage(message.claim, failure))
            self.writes.withdraw(claim)
            return
        send = self._open.get(claim.ticket_id)
        if message.intent in (Intent.TAKE, Intent.EXPECT):
            claim.machine.fire(ClaimEvent.ANNOUNCED)
            receiver.claims[message.claim] = claim
            if send is None:
                self._early.setdefault(claim.ticket_id, {})[claim] = None
                self._unmatched += 1
            else:
                self._attach(send, claim)
        elif message.intent is Intent.DECLINE:
            self._on_decline(claim, send)
            failure = None if send is None else _mismatch(send.ticket, message)
        if not claim.takes and not claim.closed:
            receiver.session.post(
                RefuseMessage(message.claim, failure) if failure else NotedMessage(message.claim)
            )
        if send is not None:
            self._end_or_wait(send)

    def close_claim(
        self, claim: IncomingClaim, failure: Failure | None, *, refuse: bool = False
    ) -> None:
        """End one claim, and its send too if that was the last that it waited for."""
        self._close(claim, failure, refuse=refuse)
        if claim.send is not None:
            self._end_or_wait(claim.send)

    def end(self, send: SendRequest, failure: Failure) -> None:
        """Fail the open claims, and the send too unless it has been delivered to someone."""
        if not send.open:
            return
        delivered = send.quota.delivered
        outcome = None if delivered else failure
        ticket_id = id_of(send.ticket)
        del self._open[ticket_id]
        self._context.timers.cancel(send.deadline)
        self._context.timers.cancel(send.expiry)
        self._context.timers.cancel(send.idle_timer)
        self._ended[ticket_id] = (
            _USED_UP
            if outcome is None
            else Failure.of(TicketExpiredError, f"{_USED_UP.cause} ({outcome.cause})")
        )
        if len(self._ended) > self._context.settings.remembered_tickets:
            self._ended.popitem(last=False)
        while claim := next(iter(send.claims), None):
            self._close(claim, failure if claim.takes else self._ended[ticket_id], refuse=True)
        send.fix_outcome(outcome, send.peer, receivers=delivered)

    def drain(self) -> None:
        """No more sends will start, so claims that wait for one have failed."""

        def refuse(ticket_id: TicketId) -> None:
            for claim in list(self._early.get(ticket_id, ())):
                self._close(claim, _DRAINING, refuse=True)

        self._draining = True
        self._context.defer(refuse, list(self._early))

    def _check_idle(self, send: SendRequest) -> None:
        """End a stream that its caller has forgotten, which would keep its pages for good."""
        patience = max(_IDLE_STREAM, send.claim_timeout)
        if send.aux is not None:
            return
        if self._context.now < (due := send.fed_at + patience):
            send.idle_timer = self._context.timers.start(due, partial(self._check_idle, send))
        else:
            cause = f"its stream was neither fed nor finished for {patience:g} s"
            self.end(send, Failure.of(TransferTimeoutError, cause))

    def _refusal_of(self, claim: IncomingClaim) -> Failure | None:
        profile, settings = self._context.profile, self._context.settings
        if claim.message.incarnation not in (None, profile.incarnation):
            cause = f"the source has restarted since the ticket was made, as {profile.endpoint}"
            return Failure.of(SourceRestartedError, cause)
        if claim.message.intent in (Intent.DECLINE, Intent.CONTACT):
            return None
        if claim.ticket_id in self._ended:
            return self._ended[claim.ticket_id]
        unmatched = claim.ticket_id not in self._open
        if unmatched and self._draining:
            return _DRAINING
        if len(claim.receiver.claims) >= settings.max_peer_claims:
            limit = f"{settings.max_peer_claims} claims (max_peer_claims)"
        elif unmatched and self._unmatched >= settings.max_unmatched:
            limit = f"{settings.max_unmatched} claims with no send yet (max_unmatched)"
        else:
            return None
        overloaded = Failure.of(OverloadedError, f"the sender allows {limit}")
        return None if self._was_expected(claim) else overloaded

    def _was_expected(self, claim: IncomingClaim) -> bool:
        """Whether `claim` replaces an `expect`, which its receiver is about to end."""
        send = self._open.get(claim.ticket_id)
        others = send.claims if send else self._early.get(claim.ticket_id, {})
        return [other.takes for other in others if other.receiver is claim.receiver] == [False]

    def _attach(self, send: SendRequest, claim: IncomingClaim) -> None:
        """Match a claim with its send, or refuse it if the send has no room or does not fit."""
        quota = send.quota
        if claim.takes:
            for group in quota.skipped(claim.replica, claim.message.call_number):
                self._fail(send, group, _SKIPPED)
            claim.group = quota.take(claim.replica, claim.message.call_number)
        if not (claim.group if claim.takes else quota.free or quota.awaiting(claim.replica)):
            self._close(claim, _QUOTA_USED, refuse=True)
            return
        claim.send, send.claims[claim] = send, None
        if claim.takes:
            send.peer = claim.receiver.session.peer
        if mismatch := _mismatch(send.ticket, claim.message):
            send.failure = mismatch  # even from an `expect`, this explains a later timeout
            self._close(claim, mismatch, refuse=True)
        elif claim.group is not None and claim.group.failure is not None:
            self._close(claim, claim.group.failure, refuse=True)
        elif claim.takes:
            send.claimed = True
            if send.ready:
                self.offers.owe(claim)

    def _on_decline(self, claim: IncomingClaim, send: SendRequest | None) -> None:
        refusal = _DeclinedClaim(claim.message, claim.replica, claim.receiver.session.peer)
        if send is not None:
            self._decline(send, refusal)
        elif claim.ticket_id not in self._ended:
            earlier = self._declined.setdefault(claim.ticket_id, [])
            groups = {(each.replica.name, each.message.call_number) for each in earlier}
            if (claim.replica.name, claim.message.call_number) not in groups and len(
                earlier
            ) < _KEPT_DECLINES:
                earlier.append(refusal)
            if len(self._declined) > self._context.settings.remembered_tickets:
                self._declined.popitem(last=False)

    def _decline(self, send: SendRequest, refusal: _DeclinedClaim) -> None:
        message, replica, peer = refusal
        group = send.quota.take(replica, message.call_number) or send.quota.awaiting(replica)
        if group is not None and not group.over:
            send.peer = peer
            self._fail(send, group, message.failure or _mismatch(send.ticket, message) or _DECLINED)

    def _fail(self, send: SendRequest, group: ReceiverGroup, failure: Failure) -> None:
        """A receiver needs all of its ranks, so the failure of one ends the others' claims."""
        if not group.over:
            group.failure = send.failure = failure
            if failure.retry == "same_ticket":  # it could not take the send, and another may
                send.quota.free += 1
            for claim in [claim for claim in send.claims if claim.group is group]:
                self._close(claim, failure, refuse=True)

    def _close(self, claim: IncomingClaim, failure: Failure | None, *, refuse: bool) -> None:
        claim.machine.fire(ClaimEvent.ENDED)
        del claim.receiver.claims[claim.message.claim]
        claim.receiver.unoffered.pop(claim, None)
        claim.receiver.session.flush_soon()  # a closing session waits for its last claim
        if refuse and failure is not None:
            claim.receiver.session.post(RefuseMessage(claim.message.claim, failure))
        self.writes.withdraw(claim)
        if (send := claim.send) is not None:
            del send.claims[claim]
            if claim.group is not None and not claim.group.over:
                send.peer = claim.receiver.session.peer
                if failure is None:
                    claim.group.finished += 1
                else:
                    self._fail(send, claim.group, failure)
        elif claim in (early := self._early.get(claim.ticket_id, {})):
            del early[claim]
            self._unmatched -= 1
            if not early:
                del self._early[claim.ticket_id]

    def _end_or_wait(self, send: SendRequest) -> None:
        """End a send that has nobody left to serve, or run its claim timeout between claims."""
        if not send.open:
            return
        if not send.quota.free and not send.quota.busy:
            self._conclude(send)
        elif send.claims or send.aux is None:
            self._context.timers.cancel(send.expiry)
            send.expiry = None
        elif send.expiry is None:
            send.expiry = self._context.after(send.claim_timeout, lambda: self._conclude(send))

    def _conclude(self, send: SendRequest) -> None:
        if send.quota.delivered and not send.claims:
            self.end(send, _USED_UP)  # it succeeds, and there is nobody left to tell why it ended
            return
        absent = send.quota.absentees()
        who = f"{absent} did not claim" if absent else "nobody claimed"
        within, failure = f"the send within {send.claim_timeout:g} s", send.failure
        if absent or failure is None:
            failure = Failure.of(TicketExpiredError, f"{who} {within}")
        elif failure.retry == "same_ticket":  # but the ticket is over now
            failure = failure.again(f"no receiver that fits claimed {within}")
        self.end(send, failure)


def _mismatch(ticket: Ticket, message: messages.ClaimMessage) -> Failure | None:
    differing = [
        f"{name} is {ours!r} on the sender and {theirs!r} on the receiver"
        for name, ours, theirs in (
            ("the token count", ticket.tokens, message.tokens),
            ("the content tag", ticket.content, message.content),
        )
        if ours != theirs
    ]
    return Failure.of(TicketMismatchError, "; ".join(differing)) if differing else None
