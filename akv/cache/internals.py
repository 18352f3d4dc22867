"""The interface that a `Cache` gives to the rest of akv."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from akv.cache.elastic import ElasticMemory
from akv.cache.layout import Layout
from akv.cache.leases import LeaseTable
from akv.cache.space import PageSpace
from akv.cache.views import View
from akv.errors import ConfigError


@dataclass(frozen=True, eq=False)
class CacheInternals:
    """All that a runtime or a page pool may use of a cache. It is not part of the public API.

    Attributes:
        layout: Where the cache's bytes are, as plain data that peers can exchange.
        views: The engine's tensor behind each buffer of `layout`, in the same order.
        device: The device that holds those tensors.
        max_tokens: The length of the longest request, if the engine has stated it.
        lookahead: How many later tokens a position depends on, if the engine has stated it.
        spaces: The state of each group's pages, by the group's name.
        leases: Records which pages a transfer may still touch.
        memory: Lists the addresses to register, and tells runtimes when that list changes.
    """

    layout: Layout
    views: Sequence[View]
    device: torch.device
    max_tokens: int | None
    lookahead: int | None
    spaces: Mapping[str, PageSpace]
    leases: LeaseTable
    memory: ElasticMemory

    def group_name(self, group: str | None) -> str:
        """Check a caller's `group` argument. `None` stands for the cache's only group."""
        if group is None and len(self.spaces) == 1:
            return next(iter(self.spaces))
        if group is None or group not in self.spaces:
            raise ConfigError(f"name one of the cache's groups, {list(self.spaces)}: not {group!r}")
        return group

    def space_of(self, group: str | None) -> PageSpace:
        return self.spaces[self.group_name(group)]
