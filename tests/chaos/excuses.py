"""Which requests had to succeed.

A *patient* request has timeouts that outlast every fault, and is never cancelled. Only what has
happened to its own two workers can excuse its failure:

- one of them was killed or stopped before it ended, or
- they were frozen or cut off for so long that one may have taken the other for lost.

A shorter freeze or cut must cost it only time, and so must any fault of any other worker.
"""

from dataclasses import dataclass

from tests.chaos.schedule import ENDINGS, PEER_TIMEOUT
from tests.support.slowdown import SLOWDOWN

_TOLERATED = PEER_TIMEOUT / 2  # heartbeats take another quarter, and a busy machine the last
_AFTERMATH = 1.0 * SLOWDOWN  # in which a session that has been given up is replaced


@dataclass
class Patient:
    """A patient request as it happened. `error` is that of the first side to fail."""

    key: str
    ends: tuple[str, str]
    start: float
    stop: float
    error: str | None


def troubles(request, spells):
    """List the faults that touched a request."""
    return [
        spell
        for spell in spells
        if spell.victim in request.ends
        and spell.start <= request.stop
        and (spell.kind in ENDINGS or _silent_until(spell) + _AFTERMATH >= request.start)
    ]


def is_excused(request, spells):
    touched = troubles(request, spells)
    if any(spell.kind in ENDINGS for spell in touched):
        return True
    return sum(_silent_until(spell) - spell.start for spell in touched) > _TOLERATED


def _silent_until(spell):
    """After a cut, TCP backs off for about as long again, and finding a neighbour takes 1 s."""
    return spell.stop if spell.frozen else spell.stop + (spell.stop - spell.start) + 1
