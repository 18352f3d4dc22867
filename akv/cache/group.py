"""Buffers that share a page table."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from akv.cache.buffers import Buffers
from akv.cache.layout import MAX_BUFFERS, GroupLayout
from akv.cache.space import MAX_DOMAIN
from akv.cache.views import View
from akv.errors import LayoutError
from akv.ticket import MAX_COUNT, is_count


class GroupInternals(NamedTuple):
    """What the rest of akv uses of a `Group`. It is not part of the public API."""

    views: list[View]  # in order of layer and role, like the buffers of `layout`
    layout: GroupLayout  # without a name, which the cache gives it
    shares: str | None
    domains: NDArray[np.uint8] | None


class Group:
    """The buffers of one page table: full attention, one window size, state, or a drafter.

    Args:
        buffers: Its tensors. All have the same number of pages.
        window: How many tokens a query attends to, itself included. Pages behind that do not move.
        sinks: How many leading tokens are attended to regardless of the window.
        state: A request has one page here, which holds its state after all of its tokens.
        page_tokens: How many tokens a page spans, where no buffer has a `token` axis to show it.
        shares: The name of an earlier group whose pages this one draws on. A page number then
            serves one of them at a time, and their pages of equal number may overlap in memory.
        domains: The locality domain of each page, such as its NUMA node. The default is 0.

    Raises:
        LayoutError: The buffers disagree on their pages, or the arguments contradict them.
    """

    def __init__(
        self,
        *buffers: Buffers,
        window: int | None = None,
        sinks: int = 0,
        state: bool = False,
        page_tokens: int | None = None,
        shares: str | None = None,
        domains: Sequence[int] | None = None,
    ) -> None:
        if not buffers or not all(isinstance(each, Buffers) for each in buffers):
            raise LayoutError("a group is made of one or more akv.Buffers")
        views = [view for each in buffers for view in each.internals.views]
        if len(views) > MAX_BUFFERS:
            raise LayoutError(f"a cache may have at most {MAX_BUFFERS} buffers")
        views.sort(key=lambda view: (view.layer, view.role))
        if not isinstance(shares, str | None):
            raise LayoutError(f"shares must be the name of one group, not {shares!r}")
        window, sinks = _count("window", window, 1), _count("sinks", sinks or 0, 0) or 0
        spanned = _common_size(views, "token", lambda view: view.page_tokens)
        tokens = _count("page_tokens", spanned or page_tokens, 1)
        if page_tokens not in (None, tokens):
            raise LayoutError(
                f"page_tokens is {page_tokens}, and the token axis has size {tokens}"
                f"{_counting_note(views)}"
            )
        if state and (tokens or window):
            raise LayoutError("a group of state has no token axis, no page_tokens and no window")
        if not state and not tokens:
            raise LayoutError("no axis is named 'token': name one, or give page_tokens or state")
        if sinks and window is None:
            raise LayoutError("sinks mean nothing without a window")
        described = tuple(view.describe() for view in views)
        pages = _common_size(views, "page", lambda view: view.size("page")) or 0
        layout = GroupLayout("", pages, tokens, window, sinks, described)
        if domains is not None and (shares is not None or any(v.reservation for v in views)):
            raise LayoutError("shared pages have their owner's domains, and reserved ones grow's")
        checked = None if domains is None else _checked_domains(domains, pages)
        self.internals = GroupInternals(views, layout, shares, checked)

    @property
    def pages(self) -> int:
        """How many page numbers there are."""
        return self.internals.layout.pages

    @property
    def page_tokens(self) -> int | None:
        """How many tokens a page spans, those of other ranks included, or `None` for state."""
        return self.internals.layout.page_tokens

    @property
    def page_bytes(self) -> int:
        """The size of one page, over all buffers."""
        return self.internals.layout.page_bytes


def _common_size(views: list[View], axis: str, size: Callable[[View], int | None]) -> int | None:
    """Return the size on which all the views that have `axis` must agree."""
    having = [view for view in views if axis in view.axes]
    for view in having:
        if size(view) != size(having[0]):
            raise LayoutError(
                f"the {axis} axis has size {size(having[0])} in {having[0]} "
                f"and {size(view)} in {view}{_counting_note(views) if axis == 'token' else ''}"
            )
    return size(having[0]) if having else None


def _counting_note(views: list[View]) -> str:
    """Explain a token count in an error, if it differs from the size of the tensors' axis."""
    plain = all(v.page_tokens == v.size("token") for v in views if "token" in v.axes)
    return "" if plain else ", counting the tokens of all ranks, subpages and rows"


def _checked_domains(domains: Sequence[int], pages: int) -> NDArray[np.uint8]:
    with suppress(TypeError, ValueError):
        given = np.asarray(domains)
        fits = given.shape == (pages,) and given.dtype.kind in "iu"
        if fits and given.min() >= 0 and given.max() <= MAX_DOMAIN:
            return given.astype(np.uint8)
    raise LayoutError(f"domains must be from 0 to {MAX_DOMAIN}, for each of {pages} pages")


def _count(name: str, value: int | None, least: int) -> int | None:
    if value is not None and (not is_count(value) or value < least):
        raise LayoutError(f"{name} must be an integer from {least} to {MAX_COUNT}, not {value!r}")
    return None if value is None else int(value)
