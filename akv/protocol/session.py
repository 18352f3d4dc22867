"""What both ends of a session do: deliver messages, notice silence, and close."""

import math
from abc import ABC, abstractmethod

from akv.backends.transport import Network
from akv.cache.scope import differences
from akv.errors import IncompatiblePeerError, PeerLostError, ProtocolError
from akv.planning.peer_plan import obstacles, summarise
from akv.protocol.actions import Origin
from akv.protocol.context import CoreContext, worth_moving
from akv.protocol.messages import Batch, Failure, Message, Profile
from akv.protocol.operator import PeerRow
from akv.protocol.peers import Peers
from akv.protocol.reliable import ReliableChannel
from akv.protocol.states import SESSION, Machine, SessionEvent, SessionState

_BEATS_PER_TIMEOUT = 4


def refusal(sender: Profile, receiver: Profile) -> Failure | None:
    """Say why these two cannot exchange pages, if they cannot. Each side works it out itself."""
    ours, theirs = (side.meaning | {"transport": side.transport} for side in (sender, receiver))
    wanted = set(receiver.replica.buffers)
    # If only one side has a drafter, the buffers are compared one by one instead.
    if wanted != set(sender.replica.buffers):
        ours["geometry"] = theirs["geometry"] = ""
    reasons = differences(ours, theirs)
    unwanted = (b for b in sender.layout.buffers if b.key not in wanted and not b.optional)
    reasons += summarise((buffer, "the receiver does not have it") for buffer in unwanted)
    reasons += [] if common_paths(sender, receiver) else [_no_path(sender, receiver)]
    return incompatible(reasons + obstacles(sender.layout, receiver.layout))


def common_paths(sender: Profile, receiver: Profile) -> list[str]:
    """Return the paths that could carry pages between these two, the receiver's best first."""
    return [
        path.name
        for path in receiver.paths
        if (theirs := sender.path(path.name))
        and (theirs.pages or theirs.slots)
        and (path.slots or (path.pages and theirs.pages))
    ]


def _no_path(sender: Profile, receiver: Profile) -> str:
    ours, theirs = ([path.name for path in side.paths] for side in (sender, receiver))
    if set(ours) & set(theirs):
        return (
            "the transport reaches the sender's pages only through slots, "
            "so the receiver needs staging_bytes above 0"
        )
    return f"they share no path: the sender has {ours}, and the receiver {theirs}"


def incompatible(reasons: list[str]) -> Failure | None:
    return Failure.of(IncompatiblePeerError, "; ".join(reasons)) if reasons else None


class Session(ABC):
    """One end of a session between a receiver and a sender that have greeted each other.

    Closing a session fails its claims, and releases no memory. It is forgotten only once all its
    grants are settled on this side. So a sender that no longer knows a session has no write under
    way for it.
    """

    def __init__(
        self,
        context: CoreContext,
        peers: Peers,
        name: str,
        origin: Origin,
        profile: Profile,
        version: int,
    ) -> None:
        self.name = name
        self.origin = origin
        self.profile = profile
        self.version = version  # of the protocol
        self.peer_state = peers.join(self, profile)
        self.path: str | None = None  # of the last connection whose probe landed
        self._network: Network | None = None  # of that connection too
        self._context = context
        self._peers = peers
        self._machine = Machine(SESSION)
        self._channel = ReliableChannel()
        self._heard = self._spoke = context.now
        self._reachable = True  # whether anyone is there to hear a goodbye
        self._timer: int | None = None
        self._timer_due = math.inf
        self._probe_due = math.inf
        self._probe_error: str | None = None
        self._await_probe()

    @property
    def peer(self) -> str:
        return self.profile.endpoint

    @property
    def state(self) -> SessionState:
        return self._machine.state

    @property
    def live(self) -> bool:
        return self.state in (SessionState.PROBING, SessionState.OPEN)

    @property
    def has_room(self) -> bool:
        """Whether the peer has kept up with what it was sent."""
        return self._channel.has_room

    @property
    @abstractmethod
    def settled(self) -> bool:
        """Whether nothing is left that needs this session."""

    @abstractmethod
    def _handle(self, message: Message) -> None:
        """Act on the peer's next message, or raise `ProtocolError` having changed nothing."""

    @abstractmethod
    def _closing(self, failure: Failure, *, recoverable: bool) -> None:
        """Say goodbye, and defer the end of each claim."""

    @abstractmethod
    def _forgotten(self) -> None: ...

    def row(self, role: str) -> PeerRow:
        ours, theirs = self._context.profile.process, self.profile.process
        if ours is None or theirs is None:
            where = "on an unknown host"
        elif self.peer_state.elsewhere:
            where = "on another host"
        else:
            namespace = "this" if ours.namespace == theirs.namespace else "another"
            where = f"on this host, in {namespace} PID namespace"
        state = "dead" if self.peer_state.dead else self.state.name.lower()
        pid, silence = theirs.pid if theirs else None, self._context.now - self._heard
        return PeerRow(self.peer, role, state, pid, where, silence, self.path, *self._network or ())

    def post(self, message: Message) -> None:
        self._channel.post(message)
        self.flush_soon()

    def flush_soon(self) -> None:
        """Have the next flush send this session's messages, and see whether it can be forgotten."""
        self._context.flushes[self._flush] = None

    def on_batch(self, batch: Batch) -> None:
        self._heard, self._reachable = self._context.now, not self.peer_state.dead
        self.flush_soon()
        try:
            messages = self._channel.accept(batch, self._context.now)
        except ProtocolError as error:
            self.fail(Failure.of(ProtocolError, str(error)))
            return
        for message in messages:
            try:
                self._handle(message)
            except ProtocolError as error:  # go on, since a later message may be a report
                self.fail(Failure.of(ProtocolError, str(error)))

    def fail(self, failure: Failure) -> None:
        """Close, and log the reason for an operator."""
        if self.live:
            self._context.log("warning", "peer_failed", peer=self.peer, cause=failure.cause)
            self.close(failure)

    def close(self, failure: Failure, *, recoverable: bool = False) -> None:
        """Fail the claims. If it is `recoverable`, those with no offer yet try a new session."""
        if self.live:
            self._machine.fire(SessionEvent.ENDED)
            self._closing(failure, recoverable=recoverable)

    def peer_forgot(self, failure: Failure) -> None:
        """The peer does not know this session, so nothing more can be delivered."""
        self._reachable = False
        self.close(failure, recoverable=True)
        self.flush_soon()

    def peer_died(self, failure: Failure) -> None:
        if self.live:
            self._context.log("warning", "peer_failed", peer=self.peer, cause=failure.cause)
        self.peer_forgot(failure)

    def repeat_all(self) -> None:
        """Put all that is unacknowledged on the wire, where a frozen peer will still find it."""
        self._channel.rewind()
        self._transmit(insist=self._channel.owes_ack)

    def _await_probe(self) -> None:
        self._probe_due = min(
            self._probe_due, self._context.now + self._context.settings.peer_timeout
        )
        self.flush_soon()

    def _probe_landed(self, path: str, network: Network, role: str) -> None:
        self._probe_due, self._probe_error = math.inf, None
        if self.state is SessionState.PROBING:
            self._machine.fire(SessionEvent.PROBE_LANDED)
        if (path, network) == (self.path, self._network):
            return
        self.path, self._network = path, network
        way = {"path": path, "network": network.kind, "lanes": ",".join(network.lanes) or None}
        log = self._context.log
        log("info", "peer_connected", peer=self.peer, role=role, **way, protocol=self.version)
        if network.fallback is not None:
            log("warning", "fell_back_to_tcp", peer=self.peer, cause=network.fallback)

    def _flush(self) -> None:
        if self.state is SessionState.CLOSED:
            return
        now, closing = self._context.now, self.state is SessionState.CLOSING
        insist = now >= self._beat_due or (closing and self._channel.owes_ack)
        unreachable = not self._reachable or now >= self._silence_due
        over = closing and self.settled and (self._channel.delivered or unreachable)
        if over:  # send it all again, so that a frozen peer finds our reports when it thaws
            self._channel.rewind()
        self._transmit(insist=insist)
        if over:
            self._machine.fire(SessionEvent.SETTLED)
            self._context.timers.cancel(self._timer)
            self._peers.leave(self, self.peer_state)
            self._forgotten()
            return
        due = min(self._channel.deadline, self._beat_due)
        if self.live:
            due = min(due, self._silence_due, self._probe_due)
        if worth_moving(self._timer_due, due):
            self._context.timers.cancel(self._timer)
            self._timer, self._timer_due = self._context.timers.start(due, self._tick), due

    def _transmit(self, *, insist: bool) -> None:
        for batch in self._channel.batches(self.name, self._context.now, insist=insist):
            self._context.transmit(self.origin, batch, self.version)
            self._spoke = self._context.now

    def _tick(self) -> None:
        self._timer_due = math.inf
        self.flush_soon()
        now, patience = self._context.now, self._context.settings.peer_timeout
        if now >= self._silence_due:
            self.fail(Failure.of(PeerLostError, f"the peer was silent for {patience:g} s"))
        elif now >= self._probe_due:
            why = self._probe_error or "check the transport's network"
            cause = f"no probe landed in {patience:g} s: {why}"
            self.fail(Failure.of(PeerLostError, cause))

    @property
    def _beat_due(self) -> float:
        patience = min(self._context.settings.peer_timeout, self.profile.peer_timeout)
        return self._spoke + patience / _BEATS_PER_TIMEOUT

    @property
    def _silence_due(self) -> float:
        return self._heard + self._context.settings.peer_timeout
