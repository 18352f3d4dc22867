"""Checking the page numbers that callers pass."""

import array
import reprlib
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from akv.cache.layout import (
    NO_PAGE,
    SHORT_TABLE,
    GroupLayout,
    Ints,
    Layout,
    Tables,
    bounds,
    has_repeats,
    present,
    stale_tokens,
    without,
)
from akv.cache.space import PageSpace
from akv.errors import PageError
from akv.ticket import is_count

Table = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor
Pages = Table | Mapping[str, Table]
"""A page table for each group, by name. With one group, the table alone will do."""


def label(group: GroupLayout) -> str:
    """Return the words that name a group in an error, or nothing if it has no name."""
    return f" of group {group.name!r}" if group.name else ""


def tables_in(pages: Pages, layout: Layout) -> list[Table]:
    """Return each group's table. Other names are ignored, so pipeline stages can share `pages`."""
    names = [group.name for group in layout.groups]
    if not isinstance(pages, Mapping):
        if len(names) > 1:
            raise PageError(f"pages must map each of the groups {names} to its page table")
        return [pages]
    if missing := [name for name in names if name not in pages]:
        wanted = f"the groups {missing}" if missing[0] else "no names: this cache's group has none"
        raise PageError(f"pages has {reprlib.repr(list(pages))}, and needs {wanted}")
    return [pages[name] for name in names]


def page_numbers(table: Table, group: GroupLayout, entries: int | None = None) -> Ints:
    """Check and copy `table`, so that the caller may go on changing it. It may hold `NO_PAGE`.

    Only the first `entries` are taken, because engines pad the rest of a table with anything.
    """
    if isinstance(table, torch.Tensor) and not table.is_cpu:
        raise PageError(
            f"pages must be on the host, not on {table.device}: reading them there would block "
            "the loop until the device's queued work is over. Pass the scheduler's own copy"
        )
    try:
        given = _as_array(table, group.pages + 2 if entries is None else entries)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PageError(f"pages must be a flat sequence of integers: {error}") from None
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise PageError(f"pages must be a flat sequence of integers, not {reprlib.repr(table)}")
    given = given[:entries]
    least, greatest = bounds(given)
    if least < NO_PAGE or greatest >= group.pages:
        at = ((given < NO_PAGE) | (given >= group.pages)).argmax()
        raise PageError(
            f"page {given[at]} at position {at}{label(group)} is out of range: "
            f"the cache has pages 0 to {group.pages - 1}"
        )
    return given.astype(np.int64)


def _as_array(table: Table, enough: int) -> NDArray[Any]:
    """Convert a table to an array, more quickly than `np.asarray` where it is a long list.

    NumPy inspects all items of a sequence before it converts any, which is four times slower.

    Args:
        enough: Where a `range` is cut off. That many entries are enough to use it, or to find that
            it is out of range.
    """
    if isinstance(table, range):
        table = table[:enough]
        return np.arange(table.start, table.stop, table.step)
    if isinstance(table, list | tuple) and len(table) > SHORT_TABLE and type(table[0]) is int:
        with suppress(TypeError, OverflowError):  # the quickest, but it does not take `NO_PAGE`
            return np.frombuffer(array.array("L", table), np.ulong)
        with suppress(TypeError, struct.error):
            return np.frombuffer(struct.Struct(f"{len(table)}q").pack(*table), np.int64)
    return np.asarray(table)


def page_table(table: Table, group: GroupLayout, history: int, have: int, stop: int) -> Ints:
    """Check that `table` has a page for each of the tokens `[have, stop)` that is not stale.

    Return a copy with `NO_PAGE` in the stale entries, since an engine may have left anything there.
    """
    numbers = page_numbers(table, group, group.pages_for(stop))
    stale = group.stale(history)
    for span in without((have, stop), stale):
        needed = group.entries(*span)
        if len(numbers) < needed.stop:
            size = f" of {group.page_tokens}" if group.page_tokens else ""
            prefix = ", counting those of the prefix" if have else ""
            raise PageError(
                f"too few pages{label(group)}: {stop} tokens need {group.pages_for(stop)} pages"
                f"{size}{prefix}, and {len(numbers)} were given"
            )
        if len(present(numbers[needed])) < needed.stop - needed.start:
            raise PageError(
                f"page {NO_PAGE} (NO_PAGE) at position {needed.start + numbers[needed].argmin()}"
                f"{label(group)} is out of range: tokens there need a page"
            )
    if stale is not None:
        numbers[group.entries(*stale)] = NO_PAGE
    return numbers


def source_tables(pages: Pages, layout: Layout, tokens: int) -> Tables:
    pairs = zip(tables_in(pages, layout), layout.groups, strict=True)
    return tuple(page_table(table, group, tokens, 0, tokens) for table, group in pairs)


def destination_tables(
    pages: Pages,
    layout: Layout,
    spaces: Sequence[PageSpace],
    tokens: int,
    have: int | Mapping[str, int],
) -> tuple[Tables, tuple[int, ...]]:
    """Return the pages that a receive writes, and how many tokens each group has already."""
    if isinstance(have, Mapping):  # a misspelt name would let a shared prefix be overwritten
        known = pages if isinstance(pages, Mapping) else [group.name for group in layout.groups]
        if unknown := [name for name in have if name not in known]:
            raise PageError(f"have names {reprlib.repr(unknown)}, for which pages has no table")
    haves = [have.get(g.name, 0) if isinstance(have, Mapping) else have for g in layout.groups]
    tables = []
    for table, group, had in zip(tables_in(pages, layout), layout.groups, haves, strict=True):
        if not is_count(had) or had > tokens:
            raise PageError(f"have must be an integer from 0 to the {tokens} tokens, not {had!r}")
        if had % (group.page_tokens or 1) and had != tokens:
            raise PageError(
                f"have={had} is not on a boundary of the {group.page_tokens}-token pages"
                f"{label(group)}"
            )
        tables.append(page_table(table, group, tokens, int(had), tokens))
    # This includes the prefix's pages, which must not be overwritten.
    check_distinct(tables, spaces)
    for numbers, group, had in zip(tables, layout.groups, haves, strict=True):
        if had:
            numbers[: len(numbers) if had == tokens else group.entries(had, tokens).start] = NO_PAGE
    return tuple(tables), tuple(map(int, haves))


def check_prefix(layout: Layout, haves: Sequence[int], tokens: int, offered: int) -> None:
    """Raise if a receive of the first `tokens` needs what a sender of `offered` no longer has.

    The check ignores the sender's page size, so that all ranks decide alike without asking a peer.
    """
    for group, have in zip(layout.groups, haves, strict=True):
        if group.page_tokens is None and have < tokens:
            raise PageError(
                f"the state{label(group)} is that after all {offered} tokens, "
                f"so a receive cannot take only the first {tokens}"
            )
        first, stop = stale_tokens(offered, 1, group.window, group.sinks) or (0, 0)
        needed = without((have, tokens), stale_tokens(tokens, 1, group.window, group.sinks))
        if any(max(start, first) < min(end, stop) for start, end in needed):
            raise PageError(
                f"after {offered} tokens the window{label(group)} has left tokens {first} to "
                f"{stop - 1} behind, so a receive cannot take only the first {tokens}"
            )


def check_distinct(tables: Sequence[Ints], spaces: Sequence[PageSpace]) -> None:
    for space in dict.fromkeys(spaces) if sum(map(len, tables)) > 1 else ():
        sharing = [present(t) for t, its in zip(tables, spaces, strict=True) if its is space]
        pages = sharing[0] if len(sharing) == 1 else np.concatenate(sharing)
        if has_repeats(pages, space.size):
            numbers, counts = np.unique_counts(pages)
            raise PageError(f"page {numbers[(counts > 1).argmax()]}{space.label} is listed twice")
