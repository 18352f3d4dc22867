"""Which source rank writes what, so that each byte of a destination has exactly one writer."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from akv.cache.layout import Buffer, Layout, Span
from akv.planning.leg import Leg
from akv.planning.pattern import Box
from akv.planning.route import Route, summarise


class Share(NamedTuple):
    """A run of one leg's pairs."""

    leg: Leg
    pairs: Span


class Deal(NamedTuple):
    shares: list[list[Share]]  # for each source
    obstacles: list[str]  # with any, there are no shares


def deal(routes: Sequence[Route], destination: Layout, rank: int, *, together: bool = True) -> Deal:
    """Share the destination's buffers out among the sources.

    Sources with the same part of a buffer are replicas. They take equal runs of layers, starting
    with a different one for each destination `rank`, so that all carry a share of every request.
    Only ranks that have started `together` are known to have equal bytes there.
    """
    parts: list[dict[Box, list[int]]] = [{} for _ in destination.buffers]
    for source, route in enumerate(routes):
        for pair in itertools.chain.from_iterable(leg.pairs for leg in route.legs):
            parts[pair.destination].setdefault(pair.box, []).append(source)
    flaws = zip(
        destination.buffers, map(partial(_flaw, together), destination.buffers, parts), strict=True
    )
    if obstacles := summarise((buffer, flaw) for buffer, flaw in flaws if flaw):
        return Deal([], obstacles)

    # Each group is dealt by itself, since their pages differ in size and in number.
    offers = [
        (number, (destination.homes[number], *replicas))
        for number, boxes in enumerate(parts)
        for replicas in boxes.values()
    ]
    totals, dealt = Counter(kind for _, kind in offers), Counter[tuple[int, ...]]()
    chosen: list[set[int]] = [set() for _ in routes]
    for number, kind in offers:
        replicas = kind[1:]
        turn = dealt[kind] * len(replicas) // totals[kind] + rank
        chosen[replicas[turn % len(replicas)]].add(number)
        dealt[kind] += 1
    return Deal(list(map(_runs, routes, chosen)), [])


def _flaw(together: bool, buffer: Buffer, boxes: dict[Box, list[int]]) -> str | None:
    if not boxes:
        return "none of the sources has it"
    if not together and max(map(len, boxes.values())) > 1:
        return "several sources have it, and they are not the Ranks of one engine"
    for one, other in itertools.combinations(boxes, 2):
        if all(a[0] < b[1] and b[0] < a[1] for a, b in zip(one, other, strict=True)):
            return "two sources have shards of it that overlap and are not equal"
    covered = sum(math.prod(stop - start for start, stop in box) for box in boxes)
    if covered * buffer.itemsize < buffer.cell_bytes:
        return f"the sources have only {covered * buffer.itemsize / buffer.cell_bytes:.0%} of it"
    return None


def _runs(route: Route, buffers: set[int]) -> list[Share]:
    shares = []
    for leg in route.legs:
        first = 0
        for taken, run in itertools.groupby(pair.destination in buffers for pair in leg.pairs):
            stop = first + len(list(run))
            if taken:
                shares.append(Share(leg, (first, stop)))
            first = stop
    return shares
