"""Listing, verifying and removing the pages of a memory tier, a little in each turn of the loop."""

from collections.abc import Sequence

from akv.copy.host import host_bytes
from akv.outcomes import StoreContents
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.pacing import LoopBudget

_AT_ONCE = 1024  # pages that are removed
_GLANCE = 256  # bytes, which almost always show that a page is not blank


def contents(tier: MemoryTier) -> StoreContents:
    pages = sum(len(tier.names(group)) for group in range(len(tier.families)))
    return StoreContents(pages, tier.stored_bytes)


async def verify(tier: MemoryTier, budget: LoopBudget, *, repair: bool) -> StoreContents:
    """Find the pages that are all zeros. The tier keeps no checksums, so none can be damaged."""
    found, blank = contents(tier), 0
    for group, names in tier.reported().items():
        for name in names:
            await budget.turn()
            if (page := tier.names(group).get(name)) is not None and _is_blank(tier, group, page):
                blank += tier.remove(group, [name]) if repair else 1
    return StoreContents(found.entries, found.bytes, blank=blank)


async def remove(tier: MemoryTier, group: int, names: Sequence[bytes], budget: LoopBudget) -> int:
    count = 0
    for start in range(0, len(names), _AT_ONCE):
        await budget.turn()
        count += tier.remove(group, names[start : start + _AT_ONCE])
    return count


def _is_blank(tier: MemoryTier, group: int, page: int) -> bool:
    parts = [host_bytes(p.address + page * p.pitch, p.first.size) for p in tier.parts[group]]
    return not (parts[0][:_GLANCE].any() or any(part.any() for part in parts))
