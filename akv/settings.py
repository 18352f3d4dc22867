"""A runtime's limits and deadlines."""

import math
from dataclasses import dataclass, fields

KiB, MiB = 1 << 10, 1 << 20
MIN_SLOT_BYTES = 4 * KiB


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Limits and deadlines. Sizes are in bytes and times in seconds. None of them affects safety.

    Attributes:
        staging_bytes: All staging memory. Half serves sends and half receives. 0 turns staging off.
        slot_bytes: One staging slot, and so the largest staged piece.
        stage_below: Transfers whose ranges average fewer bytes than this are staged.
        max_sends: Open sends. One more fails at once.
        max_receives: Open receives. One more fails at once.
        peer_claims: Open claims on one peer, and from one peer. One more fails at once.
        remembered_tickets: How many ended sends are remembered, so that a late claim fails at once
            rather than at its timeout.
        peer_timeout: The silence after which a peer's requests fail.
        drain_timeout: How long leaving `async with` lets open transfers finish.
        fence_timeout: How long drain then waits for peers to answer its fences.
    """

    staging_bytes: int = 64 * MiB
    slot_bytes: int = 4 * MiB
    stage_below: int = 16 * KiB
    max_sends: int = 16384
    max_receives: int = 16384
    peer_claims: int = 8192
    remembered_tickets: int = 4096
    peer_timeout: float = 30.0
    drain_timeout: float = 10.0
    fence_timeout: float = 2.0


_LEAST = {
    "staging_bytes": 0,
    "slot_bytes": MIN_SLOT_BYTES,
    "stage_below": 0,
    "peer_timeout": 0.1,
    "drain_timeout": 0,
    "fence_timeout": 0,
}


def problems_with(settings: Settings) -> list[str]:
    """Describe everything that is wrong with `settings`."""
    problems = []
    for field in fields(settings):
        value, least = getattr(settings, field.name), _LEAST.get(field.name, 1)
        kinds, noun = ((int,), "an integer") if field.type is int else ((int, float), "a number")
        if type(value) not in kinds or not least <= value < math.inf:
            problems.append(f"{field.name} must be {noun} of at least {least}, not {value!r}")
    if not problems and 0 < settings.staging_bytes < 2 * settings.slot_bytes:
        problems.append(
            f"staging_bytes ({settings.staging_bytes}) must be 0 or hold a slot for each "
            f"direction: raise it, or lower slot_bytes ({settings.slot_bytes})"
        )
    return problems


def slots_per_direction(settings: Settings) -> int:
    return settings.staging_bytes // (2 * settings.slot_bytes)
