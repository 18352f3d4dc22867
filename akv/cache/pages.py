"""Checking the page numbers that callers pass."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from akv.cache.layout import Ints, Layout
from akv.errors import PageError
from akv.ticket import is_count

Pages = Sequence[int] | NDArray[np.integer[Any]] | torch.Tensor

NO_PAGE = -1
"""Stands in a page table where there is no page, such as under a prefix that is not wanted."""


def page_numbers(pages: Pages, total: int, *, entries: int | None = None) -> Ints:
    """Copy `pages` into an array, so that the caller may go on changing its own.

    With `entries`, it is a page table: it may hold `NO_PAGE`, and engines pad it with anything.
    """
    try:
        given = np.asarray(pages.cpu() if isinstance(pages, torch.Tensor) else pages)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PageError(f"pages must be a flat sequence of integers: {error}") from None
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise PageError(f"pages must be a flat sequence of integers, not {reprlib.repr(pages)}")
    given = given[:entries]
    outside = (given < (0 if entries is None else NO_PAGE)) | (given >= total)
    if outside.any():
        at = outside.argmax()
        raise PageError(
            f"page {given[at]} at position {at} is out of range: "
            f"the cache has pages 0 to {total - 1}"
        )
    return given.astype(np.int64)


def page_table(pages: Pages, layout: Layout, tokens: int, have: int = 0) -> Ints:
    """Return `pages` as a table with a page for each of the tokens `[have, tokens)`."""
    if not is_count(have) or have > tokens:
        raise PageError(f"have must be an integer from 0 to the {tokens} tokens, not {have!r}")
    if have % layout.page_tokens and have != tokens:
        raise PageError(f"have={have} is not on a boundary of the {layout.page_tokens}-token pages")
    table = page_numbers(pages, layout.pages, entries=layout.pages_for(tokens))
    needed = layout.positions(have, tokens)
    if have < tokens and len(table) < needed.stop:
        prefix = ", counting those of the prefix" if have else ""
        raise PageError(
            f"too few pages: {tokens} tokens need {needed.stop} pages of {layout.page_tokens}"
            f"{prefix}, and {len(table)} were given"
        )
    missing = table[needed] == NO_PAGE
    if missing.any():
        raise PageError(
            f"page {NO_PAGE} (NO_PAGE) at position {needed.start + missing.argmax()} "
            "is out of range: tokens there need a page"
        )
    return table


def check_distinct(pages: Ints) -> None:
    ordered = np.sort(pages[pages != NO_PAGE].astype(np.int32))
    repeats = ordered[1:] == ordered[:-1]
    if repeats.any():
        raise PageError(f"page {ordered[repeats.argmax()]} is listed twice")
