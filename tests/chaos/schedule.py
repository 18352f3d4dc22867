"""Which fault hits whom, and when: a function of the seed alone."""

import itertools
import random
from dataclasses import dataclass

from tests.support.slowdown import SLOWDOWN

WORKERS = 4
_PEER_TIMEOUT = 4.0  # faults are planned at full speed, and then stretched
PEER_TIMEOUT = _PEER_TIMEOUT * SLOWDOWN
_INTERVAL = 1.7  # on each of three paths, which makes 1,000 faults in under ten minutes
_RESTART = 1.0  # about how long a worker takes to come back

# Transfers time out after about half a second, and the fence timeout runs from there.
_BRIEF = 0.1, 1.2  # over before anything is revoked
_PAST_FENCE = 1.6, 3.4
_PAST_ALL = _PEER_TIMEOUT + 0.2, _PEER_TIMEOUT + 2  # the rotation and peer timeouts too
_AT_ONCE = 0, 0
_PROCESS_FAULTS = [
    ("freeze", _BRIEF),
    ("freeze", _BRIEF),
    ("freeze", _PAST_FENCE),
    ("freeze", _PAST_ALL),
    ("kill", _AT_ONCE),
    ("kill", _AT_ONCE),
    ("kill_frozen", (0.3, 3.4)),
    ("restart", _AT_ONCE),
]
_LINK_FAULTS = [("cut", (0.1, 3.4)), ("cut", _PAST_ALL), ("unplug", (0.1, _PEER_TIMEOUT + 2))]
KINDS = list(dict(_PROCESS_FAULTS + _LINK_FAULTS))
ENDINGS = "kill", "kill_frozen", "restart"  # these end an incarnation


@dataclass(frozen=True)
class Fault:
    """It strikes `victim` in the middle of a write between it and `partner`.

    With `in_fetch`, that write is from a memory tier.
    """

    at: float
    kind: str
    lasts: float
    victim: int
    partner: int
    victim_writes: bool
    scattered: bool
    in_fetch: bool


def schedule(seed, path, seconds, *, links, kinds=None):
    """Faults overlap, but each starts between two workers that are expected to be well."""
    chance = random.Random(f"{seed} {path}")
    possible = _PROCESS_FAULTS + _LINK_FAULTS * links
    if not (deck := [card for card in possible if card[0] in (kinds or KINDS)]):
        return
    well_at, at, seconds = [0.0] * WORKERS, 0.0, seconds / SLOWDOWN
    # Dealt and not drawn, so that a short run has most kinds.
    deals = itertools.chain.from_iterable(chance.sample(deck, len(deck)) for _ in itertools.count())
    for number, (kind, lasts) in enumerate(deals):
        at = max(at, (number + chance.random()) * _INTERVAL, sorted(well_at)[1])
        if at >= seconds:
            return
        victim, partner = chance.sample([n for n in range(WORKERS) if well_at[n] <= at], 2)
        lasts = min(chance.uniform(*lasts), seconds + 1 - at)
        well_at[victim] = at + lasts + _RESTART * (kind in ENDINGS)
        manner = chance.random() < 0.6, chance.random() < 0.25, number % 2 == 1
        yield Fault(at * SLOWDOWN, kind, lasts * SLOWDOWN, victim, partner, *manner)
