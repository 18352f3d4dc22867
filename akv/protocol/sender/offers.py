"""Telling each claim what is ready, no faster than its receiver takes that in."""

from collections import OrderedDict

from akv.planning.leg import count_runs
from akv.protocol.messages import Offer
from akv.protocol.sender.records import Claim, Inbox, Send
from akv.protocol.sender.writes import Writes
from akv.protocol.states import ClaimState
from akv.protocol.stream import weight

_PER_FLUSH = 128  # by weight


class Offers:
    """An offer is made up only when it can leave, and covers all that has been fed by then.

    So a receiver that pauses costs one waiting entry for each claim, however often their streams
    are fed, and only a few payloads are on their way to it at a time.
    """

    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self._turns: OrderedDict[Inbox, None] = OrderedDict()  # those that may be owed one

    @property
    def busy(self) -> bool:
        return bool(self._turns)

    def owe(self, claim: Claim) -> None:
        claim.inbox.unoffered[claim] = None
        self._turns[claim.inbox] = None

    def resume(self, inbox: Inbox) -> None:
        """Its receiver may have acknowledged enough to make room."""
        if inbox.unoffered:
            self._turns[inbox] = None

    def flush(self) -> None:
        """Post some of the offers that are owed, with receivers taking turns."""
        allowance = _PER_FLUSH
        while self._turns and allowance > 0:
            inbox, _ = self._turns.popitem(last=False)
            if inbox.unoffered and inbox.session.live and inbox.session.has_room:
                claim, _ = inbox.unoffered.popitem(last=False)
                allowance -= weight(self._post(claim))
                self.resume(inbox)

    def _post(self, claim: Claim) -> Offer:
        send = claim.send
        assert send is not None
        if claim.machine.state is ClaimState.WAITING:
            claim.machine.move(ClaimState.OFFERED)
        ready, runs = list(send.ready.values()), _runs_for(send, claim)
        offer = Offer(claim.wish.claim, ready, runs, send.aux, send.trace)
        claim.inbox.session.post(offer)
        self._writes.unpark(claim, complete=send.aux is not None)
        return offer


def _runs_for(send: Send, claim: Claim) -> list[int]:
    """They help to choose between slots and pages. With no such choice, an upper bound will do."""
    if (connection := claim.inbox.connection) is not None and not connection.ours.pages:
        return list(map(len, send.tables))
    send.runs = send.runs or list(map(count_runs, send.tables))
    return send.runs
