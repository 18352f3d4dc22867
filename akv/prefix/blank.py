"""Noticing that a publish names a token whose cache has never been written."""

from collections.abc import Iterator

import torch

from akv.cache.device import SideStreams
from akv.cache.internals import CacheInternals
from akv.cache.layout import NO_PAGE, Tables
from akv.cache.views import View

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class BlankCheck:
    """Looks at the last token of a publish. Tokens are computed in order, so that is the one.

    No model gives a token zeros in every layer. Fresh memory does, so a program that publishes too
    early fails on its first request. A page that still has an earlier request's cache passes.
    """

    def __init__(self, cache: CacheInternals) -> None:
        self._cache, self._streams = cache, SideStreams(cache.device)

    def __call__(self, tables: Tables) -> bool:
        """Return whether the last token in `tables` is all zeros. On a GPU, this blocks."""
        with self._streams.completed():
            checked = False
            for token in self._last_tokens(tables):
                # On the host, torch might start threads, and would give up the GIL.
                if token.numpy().any() if token.is_cpu else token.any():
                    return False
                checked = True
            return checked

    def _last_tokens(self, tables: Tables) -> Iterator[torch.Tensor]:
        for view, group in zip(self._cache.views, self._cache.layout.group_numbers, strict=True):
            if len(tables[group]) and (page := int(tables[group][-1])) != NO_PAGE:
                yield _last_token(view, page)


def _last_token(view: View, page: int) -> torch.Tensor:
    at = {"page": page, "subpage": -1, "token": -1}
    token = view.tensor.detach()[tuple(at.get(axis, slice(None)) for axis in view.axes)]
    return token.view(_INTEGERS.get(token.itemsize, token.dtype))
