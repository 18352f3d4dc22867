"""What every part of the core shares."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Literal

from akv.protocol import wire
from akv.protocol.actions import Action, Log, Origin, Transmit
from akv.protocol.messages import Packet, Profile
from akv.protocol.timers import Timers
from akv.settings import Settings


class Context:
    def __init__(self, profile: Profile, settings: Settings) -> None:
        self.profile = profile
        self.settings = settings
        self.now = 0.0
        self.timers = Timers()
        self.actions: deque[Action] = deque()
        self.ids = itertools.count()
        self.flushes: dict[Callable[[], None], None] = {}  # an ordered set

    def after(self, delay: float, callback: Callable[[], None]) -> int:
        return self.timers.start(self.now + delay, callback)

    def fresh_name(self) -> str:
        """A name that no runtime has used before."""
        return f"{self.profile.incarnation}.{next(self.ids)}"

    def transmit(self, to: Origin, packet: Packet) -> None:
        self.actions.append(Transmit(to, wire.encode(packet)))

    def log(self, level: Literal["debug", "info", "warning"], event: str, **fields: object) -> None:
        self.actions.append(Log(level, event, fields))
