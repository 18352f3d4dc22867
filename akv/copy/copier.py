"""Gathering fragments of the cache into a slot, and scattering them back. Stores use this too."""

from collections.abc import Sequence
from typing import Protocol

import torch

from akv.backends import Block
from akv.copy.device import DeviceCopier
from akv.copy.host import HostCopier

Packing = Sequence[tuple[Block, int]]
"""Fragments of the cache, each block with the address at which a slot holds it end to end."""


class Copier(Protocol):
    """Its calls block, and any thread may make them. When one returns or raises, its copy is over.

    The addresses of one call rise, and lie in one slot. The caller keeps that slot and the cache
    allocated.
    """

    def gather(self, packing: Packing) -> None:
        """Fill the slot. This may overwrite what lies between two blocks there."""

    def scatter(self, packing: Packing) -> None: ...


def copier_for(cache: torch.device, slots: torch.device) -> Copier:
    """Return the copier for a cache and slots on these devices."""
    return HostCopier() if cache.type == "cpu" else DeviceCopier(cache, slots)
