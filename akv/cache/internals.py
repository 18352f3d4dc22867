"""The interface that a `Cache` gives to the rest of akv."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from akv.cache.elastic import ElasticMemory
from akv.cache.layout import Layout
from akv.cache.leases import LeaseTable
from akv.cache.views import View


@dataclass(frozen=True, eq=False)
class CacheInternals:
    """All that a runtime or a page pool may use of a cache. It is not part of the public API.

    Attributes:
        layout: Where the cache's bytes are, as plain data that peers can exchange.
        views: The engine's tensor behind each buffer of `layout`, in the same order.
        device: The device that holds those tensors.
        max_tokens: The length of the longest request, if the engine has stated it.
        leases: Records which pages a transfer may still touch.
        memory: Lists the addresses to register, and tells runtimes when that list changes.
    """

    layout: Layout
    views: Sequence[View]
    device: torch.device
    max_tokens: int | None
    leases: LeaseTable
    memory: ElasticMemory
