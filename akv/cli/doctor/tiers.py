"""Checking the entries of `stores` that are not shared stores: the memory tier and the peers."""

from akv.cli.doctor.finding import Finding
from akv.prefix.memory.arena import memory_limit
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.tier import BaseTier


def examine(check: str, tier: BaseTier) -> Finding:
    if not isinstance(tier, MemoryTier):
        return Finding(check, "ok", f"{tier.name}: not tried, since it may start after this worker")
    limit = memory_limit()
    detail = f"{tier.name}: {tier.max_bytes:,} bytes for each rank, of this host's {limit:,}"
    if tier.max_bytes > limit:
        return Finding(check, "error", detail, "lower max_bytes, or raise the container's limit")
    return Finding(check, "ok", f"{detail}, which is room for {limit // tier.max_bytes:,} at most")
