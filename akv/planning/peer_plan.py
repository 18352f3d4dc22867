"""Matching the buffers of one source rank with those of one destination rank."""

import itertools
from collections.abc import Collection, Iterable, Sequence

from akv.cache.layout import Buffer, Ints, Layout, Tables
from akv.planning.description import Copy
from akv.planning.group_plan import BufferPair, GroupPlan, Side, Tile
from akv.planning.pattern import overlap
from akv.planning.units import Paging, common_units

_Kind = tuple[int, Paging]


class PeerPlan:
    """All that the source could write into the destination, compiled once for each peer.

    The layouts must have no `obstacles`. Ranks with nothing in common have an empty plan.
    """

    def __init__(self, source: Layout, destination: Layout) -> None:
        self.source = source
        group_plans: dict[tuple[_Kind, _Kind], list[BufferPair]] = {}
        for ours, theirs in _common_buffers(source, destination):
            sent, wanted = source.buffers[ours], destination.buffers[theirs]
            box = overlap(sent, wanted)
            if box is not None and common_units(sent.shard, wanted.shard).fraction:
                kind = _kind(source, ours), _kind(destination, theirs)
                group_plans.setdefault(kind, []).append(BufferPair(ours, theirs, box))
        self.groups = [
            GroupPlan(n, (source, destination), pairs)
            for n, pairs in enumerate(group_plans.values())
        ]

    def size(self, tiles: Sequence[Tile]) -> int:
        return sum(self.groups[tile.group].size(tile) for tile in tiles)

    def pages(self, side: Side, tiles: Sequence[Tile], tables: Tables) -> list[Ints]:
        """Return the entries of one side's page tables that hold each tile."""
        return [self.groups[tile.group].pages(side, tile, tables) for tile in tiles]

    def describe(self, side: Side, tiles: Sequence[Tile], pages: Sequence[Ints]) -> Copy:
        """Describe one side of the copy of `tiles`, given their `pages`. This is thread-safe."""
        blocks = []
        for tile, some in zip(tiles, pages, strict=True):
            blocks += self.groups[tile.group].blocks(side, tile, some)
        return Copy(blocks)


def obstacles(source: Layout, destination: Layout) -> list[str]:
    """Give every reason why a buffer that both have cannot go from one to the other."""
    found = []
    for ours, theirs in _common_buffers(source, destination):
        sent, wanted = _meaning(source, ours), _meaning(destination, theirs)
        if sent != wanted:
            found.append((source.buffers[ours], f"{sent} on the sender, {wanted} on the receiver"))
    return summarise(found)


def summarise(findings: Iterable[tuple[Buffer, str]]) -> list[str]:
    """Merge equal findings about many layers, so that an error has room for every reason."""
    layers: dict[tuple[str, str], list[int]] = {}
    for buffer, finding in findings:
        layers.setdefault((buffer.role, finding), []).append(buffer.layer)
    return [f"{_listed(some)} {role}: {finding}" for (role, finding), some in layers.items()]


def _listed(layers: Collection[int]) -> str:
    ordered = enumerate(sorted(layers))
    runs = [[n for _, n in run] for _, run in itertools.groupby(ordered, lambda x: x[1] - x[0])]
    text = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"layers {text}" if len(layers) > 1 else f"layer {text}"


def _common_buffers(source: Layout, destination: Layout) -> list[tuple[int, int]]:
    """Return each side's number for every buffer that both have, in order of layer."""
    ours, theirs = ({b.key: n for n, b in enumerate(s.buffers)} for s in (source, destination))
    return [(ours[key], theirs[key]) for key in sorted(ours.keys() & theirs.keys())]


def _kind(layout: Layout, number: int) -> _Kind:
    """Return a buffer's group and paging. One group plan has a single kind on each side."""
    group = layout.group_numbers[number]
    return group, Paging.of(layout.groups[group], layout.buffers[number])


def _meaning(layout: Layout, number: int) -> str:
    return layout.groups[layout.group_numbers[number]].meaning(layout.buffers[number])
