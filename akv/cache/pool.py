"""A page allocator for engines that have none."""

import anyio
import numpy as np

from akv.cache.cache import Cache
from akv.cache.layout import Ints
from akv.cache.pages import Pages, check_distinct, page_numbers
from akv.errors import ConfigError, PageError
from akv.ticket import is_count


class PagePool:
    """Hands out a cache's pages, and never one that a transfer may still touch.

    Raises:
        ConfigError: The cache has a pool already.
    """

    def __init__(self, cache: Cache) -> None:
        if cache._lender.on_release is not None:
            raise ConfigError(
                "this cache has a PagePool already: two would hand out the same pages"
            )
        cache._lender.on_release = self._wake
        self._cache = cache
        self._allocated = np.zeros(cache.pages, np.bool_)
        self._queue = anyio.Lock(fast_acquire=True)
        self._returned: anyio.Event | None = None

    @property
    def free_pages(self) -> int:
        """How many pages could be allocated now. Freed pages count once they are released."""
        return len(self._available())

    async def allocate(self, tokens: int) -> list[int]:
        """Return pages for `tokens` tokens, waiting in turn until there are enough.

        The lowest numbers go first, which keeps a request's pages in runs that move as one range.
        A cancelled call takes nothing.

        Raises:
            PageError: The whole cache is too small.
        """
        if not is_count(tokens):
            raise PageError(f"tokens must be an integer of at least 0, not {tokens!r}")
        count = self._cache._layout.pages_for(int(tokens))
        if count > self._cache.pages:
            raise PageError(
                f"{tokens} tokens need {count} pages, and the whole cache has {self._cache.pages}"
            )
        async with self._queue:
            while len(available := self._available()) < count:
                self._returned = anyio.Event()
                await self._returned.wait()
            self._allocated[available[:count]] = True
            return list(available[:count].tolist())

    def free(self, pages: Pages) -> None:
        """Give pages back. This is safe at any moment: a leased page returns on its release.

        Raises:
            PageError: A page is not allocated, or is listed twice. Nothing is freed then.
        """
        numbers = page_numbers(pages, self._cache.pages)
        check_distinct(numbers)
        allocated = self._allocated[numbers]
        if not allocated.all():
            raise PageError(f"page {numbers[allocated.argmin()]} is not allocated: freed twice?")
        self._allocated[numbers] = False
        self._wake()

    def _available(self) -> Ints:
        return np.flatnonzero(~(self._allocated | self._cache._lender.leased()))

    def _wake(self) -> None:
        if self._returned is not None:
            self._returned.set()
