"""Choosing which free pages a request gets."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

import numpy as np

from akv.cache.layout import Ints
from akv.cache.lender import Space, check_domain

Placement = int | Literal["pack", "spread"] | None


def check(placement: Placement) -> None:
    if placement not in (None, "pack", "spread"):
        check_domain(placement, "'pack', 'spread', None or ")


def choose(needs: Mapping[Space, int], placement: Placement) -> dict[Space, Ints] | None:
    """Return available pages for every need, or nothing if any is short. Nothing is taken."""
    if placement == "pack" and any(needs.values()):
        room: Counter[int] = Counter()
        for space in needs:
            room.update(free_by_domain(space))
        choices = (choose(needs, domain) for domain, _ in room.most_common())
        return next((choice for choice in choices if choice is not None), None)
    chosen = {}
    for space, count in needs.items():
        chosen[space] = _lowest(space, count, placement) if count else np.empty(0, np.int64)
        if len(chosen[space]) < count:
            return None
    return chosen


def could_ever(needs: Mapping[Space, int], placement: Placement) -> bool:
    """Whether the needs would be met, were every page free and every reserved one grown."""
    if placement is None or placement == "spread" or not any(needs.values()):
        return True
    highest = max(int(space.domains.max()) for space in needs)
    return any(
        all(np.count_nonzero((s.domains == domain) | ~s.usable) >= n for s, n in needs.items())
        for domain in (range(highest + 1) if placement == "pack" else [placement])
    )


def free_by_domain(space: Space) -> dict[int, int]:
    available = space.available()
    masks = {domain: space.domains == domain for domain in range(int(space.domains.max()) + 1)}
    return {
        domain: int(np.count_nonzero(available & mask))
        for domain, mask in masks.items()
        if (mask & space.usable).any()
    }


def _lowest(space: Space, count: int, placement: Placement) -> Ints:
    available = space.available()
    if placement is None:
        return np.flatnonzero(available)[:count]
    domains = range(int(space.domains.max()) + 1) if placement == "spread" else [placement]
    each = [np.flatnonzero(available & (space.domains == domain))[:count] for domain in domains]
    turns = np.concatenate([np.arange(len(pages)) for pages in each])
    return np.sort(np.concatenate(each)[np.argsort(turns, kind="stable")[:count]])
