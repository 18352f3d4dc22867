"""Choosing which free pages a request gets."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

import numpy as np

from akv.cache.layout import Ints
from akv.cache.lender import Space
from akv.errors import ConfigError
from akv.ticket import is_count

Placement = int | Literal["pack", "spread"] | None


def check(placement: Placement) -> None:
    if placement not in (None, "pack", "spread") and not is_count(placement):
        raise ConfigError(f"domain must be a number, 'pack', 'spread' or None, not {placement!r}")


def choose(needs: Mapping[Space, int], placement: Placement) -> dict[Space, Ints] | None:
    """Return available pages for every need, or nothing if any is short. Nothing is taken."""
    if placement == "pack":
        room: Counter[int] = Counter()
        for space in needs:
            room.update(free_by_domain(space))
        choices = (choose(needs, domain) for domain, _ in room.most_common())
        return next((choice for choice in choices if choice is not None), None)
    chosen = {}
    for space, count in needs.items():
        pages = np.flatnonzero(space.available())
        if placement == "spread":
            pages = pages[np.argsort(_turns(space.domains[pages]), kind="stable")]
        elif placement is not None:
            pages = pages[space.domains[pages] == placement]
        if len(pages) < count:
            return None
        chosen[space] = np.sort(pages[:count])
    return chosen


def could_pack(needs: Mapping[Space, int]) -> bool:
    """Whether one domain could meet every need, were all its pages free and all others grown."""
    return any(
        all(np.count_nonzero((s.domains == domain) | ~s.usable) >= n for s, n in needs.items())
        for domain in np.unique(np.concatenate([space.domains for space in needs]))
    )


def free_by_domain(space: Space) -> dict[int, int]:
    available = space.available()
    return {
        domain: int(np.count_nonzero(available & (space.domains == domain)))
        for domain in np.unique(space.domains[space.usable]).tolist()
    }


def _turns(domains: Ints) -> Ints:
    """For each entry, how many earlier ones have its domain."""
    turns = np.empty_like(domains)
    for domain in np.unique(domains):
        turns[domains == domain] = np.arange(np.count_nonzero(domains == domain))
    return turns
