"""Choosing which free pages a request gets."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from akv.cache.layout import Ints
from akv.cache.space import PageSpace, check_domain

Placement = int | Literal["pack", "spread"] | None
Needs = Mapping[PageSpace, int]


class Supply(NamedTuple):
    """The free pages of a space, in one domain or in all."""

    space: PageSpace
    domain: int | None

    @property
    def free(self) -> int:
        return self.space.free.count(self.domain)


def check(placement: Placement) -> None:
    if placement not in (None, "pack", "spread"):
        check_domain(placement, "'pack', 'spread', None or ")


def choose(needs: Needs, placement: Placement) -> dict[PageSpace, Ints] | None:
    """Return free pages for every need, or `None` if any is short. The pages stay free."""
    if not any(needs.values()):
        placement = None
    fitting = [each for each in _domains(needs, placement) if _short_of(needs, each) is None]
    if not fitting:
        return None
    if placement == "spread":
        return {space: _spread(space, count) for space, count in needs.items()}
    domain = max(fitting, key=lambda each: sum(space.free.count(each) for space in needs))
    return {space: space.free.lowest(count, domain) for space, count in needs.items()}


def shortfalls(needs: Needs, placement: Placement) -> dict[Supply, int]:
    """Say why `choose` fails: it will fail until one of these supplies gains that many pages."""
    short = filter(None, (_short_of(needs, domain) for domain in _domains(needs, placement)))
    return {supply: needs[supply.space] - supply.free for supply in short}


def could_ever(needs: Needs, placement: Placement) -> bool:
    """Whether the needs could be met if every page were free and every reserved page were grown."""
    if placement is None or placement == "spread":
        return True
    most = {s: s.usable_by_domain + (s.size - s.usable_by_domain.sum()) for s in needs}
    fits = np.all([most[space] >= count for space, count in needs.items()], axis=0)
    return bool(fits.any() if placement == "pack" else fits[placement])


def free_by_domain(space: PageSpace) -> dict[int, int]:
    domains = space.usable_by_domain.nonzero()[0].tolist()
    return {domain: space.free.count(domain) for domain in domains}


def _domains(needs: Needs, placement: Placement) -> list[int | None]:
    """List the domains to try. Each must meet all the needs alone, and `None` means all domains."""
    if placement == "pack":
        return [*sorted({domain for space in needs for domain in free_by_domain(space)})]
    return [None if placement is None or placement == "spread" else int(placement)]


def _short_of(needs: Needs, domain: int | None) -> Supply | None:
    short = (space for space, count in needs.items() if space.free.count(domain) < count)
    return next((Supply(space, domain) for space in short), None)


def _spread(space: PageSpace, count: int) -> Ints:
    """Take one page from each domain in turn, for as many rounds as it takes."""
    free = free_by_domain(space)

    def taken_in(rounds: int) -> int:
        return sum(min(pages, rounds) for pages in free.values())

    rounds = bisect_right(range(count + 1), count, key=taken_in) - 1
    last_round = [domain for domain in free if free[domain] > rounds][: count - taken_in(rounds)]
    shares = (space.free.lowest(min(n, rounds) + (d in last_round), d) for d, n in free.items())
    return np.sort(np.concatenate([np.empty(0, np.int64), *shares]))
