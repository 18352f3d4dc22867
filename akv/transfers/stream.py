"""A send that is fed while prefill runs."""

import reprlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from akv.cache.layout import NO_PAGE, GroupLayout, Ints, Layout, Tables
from akv.cache.pages import Pages, Table, label, page_table, tables_in
from akv.errors import AkvError, ConfigError, PageError
from akv.ticket import is_count
from akv.transfers import payload
from akv.transfers.table import TransferRecord
from akv.transfers.transfer import Transfer


class ReadyPages(NamedTuple):
    """What one call of `send`, `feed` or `finish` has made ready."""

    tables: Tables  # of all that is ready so far
    added: Tables  # the pages that are new among them
    layers: list[int]
    tokens: int
    aux: bytes | None  # with it, the send is complete


class Stream(Transfer):
    """A send that starts with nothing ready. Whatever you feed it moves at once.

    Like any `Transfer`, it has an outcome and a release. Once it has ended, `feed` and `finish` do
    nothing, so a prefill need not check between layers.

    Finish or cancel every stream, since an open one keeps its pages leased and its receivers
    waiting. A stream that is garbage-collected while open is cancelled. A stream that has been fed
    and then left alone times out after ten minutes, or after its `claim_timeout` if that is longer.
    """

    def __init__(
        self,
        record: TransferRecord,
        layout: Layout,
        offer: Callable[[ReadyPages], None],
        claimed: Callable[[], bool],
        refusal: Callable[[], AkvError | None],
        on_dropped: Callable[[], object],
    ) -> None:
        super().__init__(record)  # the runtime keeps the record, and never this object
        self._when_dropped = weakref.finalize(self, on_dropped)
        self._when_dropped.atexit = False
        self._layout, self._offer, self._claimed = layout, offer, claimed
        self._refusal = refusal
        self._tables: Tables = tuple(np.empty(0, np.int64) for _ in layout.groups)
        self._tokens = 0  # that the tables cover
        self._finished = False

    @property
    def claimed(self) -> bool:
        """Whether the stream is open and a receive has asked for it, and so has pages for it.

        An engine can hold a prefill back until then. Any thread may read this.
        """
        return self._claimed()

    @property
    def refusal(self) -> AkvError | None:
        """Why a receiver could not take the stream, while it stays open for another.

        An engine that knows that no other will come can cancel it. Any thread may read this.
        """
        return self._refusal()

    def feed(
        self,
        pages: Pages | None = None,
        *,
        layers: Iterable[int] | None = None,
        tokens: int | None = None,
    ) -> None:
        """Say that the first `tokens` of `layers` are written, and will not change before release.

        The rest of a page may be filled later. State moves once its layer has all tokens.

        Args:
            pages: The page tables so far. Only the entries that hold `tokens` are read and leased,
                and those may not differ later. Leave it out if no entry is new.
            layers: The model's layer numbers. The default is all of this rank's.
            tokens: A count from the start of the request. The default is all of the ticket's.

        Raises:
            PageError, ConfigError: Nothing has changed, and the stream is still open.
        """
        total = self.ticket.tokens
        if tokens is not None and (not is_count(tokens) or tokens > total):
            raise PageError(f"tokens must be an integer from 0 to {total}, not {tokens!r}")
        self._take(pages, self._own(layers), total if tokens is None else int(tokens), None)

    def finish(self, pages: Pages | None = None, *, aux: Any = None) -> None:
        """Feed all that is left, with the payload. The claim timeout runs from here.

        Raises:
            PageError, PayloadError, ConfigError: Nothing has changed, and the stream is still open.
        """
        self._take(pages, self._layout.layers, self.ticket.tokens, payload.encode(aux))
        self._when_dropped.detach()

    def on_release(self, callback: Callable[[Transfer], object]) -> None:
        """Have the loop call `callback(stream)` after the release, even if it has been dropped."""
        stream = weakref.ref(self)
        Transfer(self.internals).on_release(lambda send: callback(stream() or send))

    def _take(self, pages: Pages | None, layers: list[int], tokens: int, aux: bytes | None) -> None:
        if self._finished:
            raise ConfigError(f"{self.ticket} has been finished, and takes nothing more")
        if self.done():
            return
        reach, tables = max(tokens, self._tokens), self._tables
        added: Tables = ()
        if pages is not None or reach > self._tokens:
            given = tables if pages is None else tables_in(pages, self._layout)
            groups = zip(self._layout.groups, given, tables, strict=True)
            tables, added = zip(*(self._extend(*each, reach) for each in groups), strict=True)
        self._offer(ReadyPages(tables, added, layers, tokens, aux))
        self._tables, self._tokens, self._finished = tables, reach, aux is not None

    def _extend(self, group: GroupLayout, given: Table, old: Ints, reach: int) -> tuple[Ints, Ints]:
        """Return a group's table for `reach` tokens, and the part of it that is new."""
        total = self.ticket.tokens
        if group.page_tokens is None and reach < total:
            return old, old  # empty: until the last token, state may yet move to another page
        table = page_table(given, group, total, 0, reach)
        table = np.append(table, np.full(group.pages_for(reach) - len(table), NO_PAGE))
        if (changed := table[: len(old)] != old).any():
            at = changed.argmax()
            raise PageError(
                f"position {at}{label(group)} was fed as page {old[at]}, and is now {table[at]}"
            )
        return table, table[len(old) :]

    def _own(self, layers: Iterable[int] | None) -> list[int]:
        own = self._layout.layers
        if layers is None:
            return own
        listed = list(layers) if isinstance(layers, Iterable) else None
        if listed is None or not all(map(is_count, listed)) or not set(listed) <= set(own):
            raise ConfigError(
                f"layers must list some of this cache's, {reprlib.repr(own)}: "
                f"not {reprlib.repr(layers)}"
            )
        return list(map(int, listed))
