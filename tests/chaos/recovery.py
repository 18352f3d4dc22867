"""How long held pages took to come back.

A sample is a transfer that was not released together with its outcome. Its clock runs from the
outcome to the release, and stands still only while the worker that holds the pages is itself
frozen. Neither a frozen peer nor a cut link stops it, on any path. If the holder is killed first,
the sample is the time until then. A fetch that times out has no outcome until its release, so its
clock runs from its timeout.
"""

import math
import re
from dataclasses import dataclass

from tests.support.slowdown import SLOWDOWN

_LOOK_BACK = 2.0 * SLOWDOWN  # an outcome can come this long after the fault that caused it


@dataclass
class Spell:
    """A fault as it happened, to one incarnation."""

    kind: str
    victim: str
    start: float
    thawed: float = math.inf  # when it was sent SIGCONT or SIGKILL, if it was frozen
    stop: float = math.inf
    mid_write: bool = False
    in_fetch: bool = False  # the write that it was aimed at was from a memory tier

    @property
    def frozen(self):
        return self.kind in ("freeze", "kill_frozen")


def seconds(hold, spells):
    pauses = sorted((s.start, s.thawed) for s in spells if s.frozen and s.victim == hold.owner)
    total, since = 0.0, hold.start
    for start, stop in [*pauses, (math.inf, math.inf)]:
        total += max(0.0, min(start, hold.stop) - since)
        since = max(since, stop)
    return total


def cause(hold, spells):
    """Name the last fault to hit either end. Otherwise it was a cancellation, or a busy machine."""
    near = [
        spell
        for spell in spells
        if _address(spell.victim) in (_address(hold.owner), _address(hold.peer))
        and spell.start <= hold.stop
        and spell.stop >= hold.start - _LOOK_BACK
    ]
    return near[-1].kind if near else "none"


def _address(endpoint):
    """A worker and its memory tier have different endpoints at one address."""
    return endpoint and re.split("/memory|#", endpoint)[0]


def summary(samples):
    """The percentile is by nearest rank, so of under 100 samples it is the maximum."""
    ordered = sorted(samples) or [0.0]
    return {
        "recoveries": len(samples),
        "recovery_p99_s": round(ordered[math.ceil(0.99 * len(ordered)) - 1], 3),
        "recovery_max_s": round(ordered[-1], 3),
    }
