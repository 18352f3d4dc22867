"""The incarnations that this runtime has sessions with, and which of them are dead."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

from akv.errors import PeerLostError
from akv.protocol.actions import Unwatch, Watch
from akv.protocol.context import CoreContext
from akv.protocol.messages import Failure, Profile

_REMEMBERED_DEAD = 4096  # forgetting one only turns a prompt failure into a timeout


class PeerSession(Protocol):
    """A session with a peer, which must hear if that peer's process exits."""

    def peer_died(self, failure: Failure) -> None: ...


@dataclass(eq=False)
class Peer:
    """One incarnation. A restarted worker is another peer, and proves nothing about this one."""

    incarnation: str
    elsewhere: bool  # known to run under another kernel
    watched: bool = False  # its exit would be seen
    dead: bool = False
    exposed: int = 0  # bytes of ours that it could leave in quarantine
    sessions: dict[PeerSession, None] = field(default_factory=dict)


class Peers:
    def __init__(self, context: CoreContext) -> None:
        self._context = context
        self._peers: dict[str, Peer] = {}
        self._dead: OrderedDict[str, None] = OrderedDict()

    def is_dead(self, incarnation: str | None) -> bool:
        return incarnation in self._dead

    def join(self, session: PeerSession, profile: Profile) -> Peer:
        name, ours, theirs = profile.incarnation, self._context.profile.process, profile.process
        if name not in self._peers:
            elsewhere = ours is not None and theirs is not None and ours.boot != theirs.boot
            self._peers[name] = Peer(name, elsewhere)
            # In another PID namespace, the same process id would name another process.
            if ours and theirs and not elsewhere and ours.namespace == theirs.namespace:
                self._peers[name].watched = True
                self._context.actions.append(Watch(name, theirs))
        self._peers[name].sessions[session] = None
        return self._peers[name]

    def leave(self, session: PeerSession, peer: Peer) -> None:
        del peer.sessions[session]
        if not peer.sessions:
            del self._peers[peer.incarnation]
            self._context.actions.append(Unwatch(peer.incarnation))

    def set_watched(self, incarnation: str, watched: bool) -> None:
        if peer := self._peers.get(incarnation):
            peer.watched = watched

    def died(self, incarnation: str, cause: str) -> None:
        self._dead[incarnation] = None
        if len(self._dead) > _REMEMBERED_DEAD:
            self._dead.popitem(last=False)
        if peer := self._peers.get(incarnation):
            peer.dead = True
            for session in list(peer.sessions):
                session.peer_died(Failure.of(PeerLostError, cause))
