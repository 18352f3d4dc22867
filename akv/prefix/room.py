"""How much of a prompt fits into a store, counting the entries of all of an engine's ranks."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from akv.prefix.catalog import Catalog, EntryFamily

_FULL = 1 + 1e-9  # a sum of shares has rounding errors


@dataclass(frozen=True)
class StoreRoom:
    """The room in one store for one publish, which adds the pages from `have` to `tokens`.

    Attributes:
        capacity: The store's `Limited.capacity`.
        stops: Lists a family's pages for a prefix of some length, earlier chunks' among them.
    """

    catalog: Catalog
    capacity: Callable[[int], int]
    stops: Callable[[EntryFamily, int], list[range]]
    have: int
    tokens: int
    history: int

    def fitting(self) -> int:
        """Return how many of the tokens to store. More would only evict the first ones."""
        if self._share(self.tokens) <= _FULL:
            return self.tokens
        if self.have and not self.catalog.whole:
            return self.have  # the window and the state of an earlier chunk stay
        shorter = range(self.catalog.step, self.tokens, self.catalog.step)
        most = self.catalog.step * bisect.bisect_right(shorter, _FULL, key=self._share)
        # A shorter prefix is of no use without its own state and window.
        if any(family.page_tokens is None for family in self.catalog.families):
            return 0
        return most if most >= self.history else self.catalog.usable(0, self.history, most)

    @property
    def crowded(self) -> bool:
        """Whether the windows and states of earlier chunks could push the head out of the store."""
        chunk = max(self.tokens - self.have, self.catalog.step)
        return (
            not self.catalog.whole
            and sum(
                self._share_of(family, self.tokens // (family.page_tokens or chunk))
                for family in self.catalog.families
            )
            > 0.5
        )

    def _share(self, tokens: int) -> float:
        """The last chunk's window and state are as new as the head, so they need room as well."""
        return sum(
            self._share_of(family, sum(map(len, self.stops(family, tokens))))
            * (2 if self.have and not family.whole else 1)
            for family in self.catalog.families
        )

    def _share_of(self, family: EntryFamily, pages: int) -> float:
        return pages * family.slices / max(1, self.capacity(family.entry_bytes))
