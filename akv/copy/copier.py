"""Gathering fragments of the cache into a slot, and scattering them back. Stores use this too."""

from typing import Protocol

import torch

from akv.copy.device import DeviceCopier
from akv.copy.host import HostCopier
from akv.copy.runs import Packing as Packing


class Copier(Protocol):
    """Copies between the cache and one slot.

    Its calls block, and any thread may make them. When a call returns or raises, its copy has
    ended. The slot addresses of one call must rise, and lie in one slot. The caller keeps that slot
    and the cache allocated.
    """

    def gather(self, packing: Packing) -> None:
        """Fill the slot. This may also overwrite the gaps between the blocks in it."""

    def scatter(self, packing: Packing) -> None: ...


def copier_for(cache: torch.device, slots: torch.device) -> Copier:
    """Return the copier for a cache and slots on these devices."""
    return HostCopier() if cache.type == "cpu" else DeviceCopier(cache, slots)
