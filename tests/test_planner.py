"""The planner and both copiers, against an oracle that indexes tensors."""

import ctypes
import random

import numpy as np
import pytest
import torch

import akv
from akv.planning.route import DESTINATION, SOURCE, Route, count_runs, obstacles
from akv.runtime.copying import HostCopier, TorchCopier
from tests.support.caches import AXES, Kv, scattered

SETTINGS = akv.Settings(staging_bytes=8192, slot_bytes=4096)


def draw_cache(rng, **shape):
    names = AXES.split() + ["layer"] * rng.randint(0, 1)
    if rng.random() < 0.7:
        rng.shuffle(names)
    page_tokens, pad = rng.choice([1, 2, 3, 4, 8, 16]), rng.choice([0, 0, 1])
    return Kv(pages=60, page_tokens=page_tokens, axes=" ".join(names), pad=pad, **shape)


def draw_table(rng, kv, tokens):
    pages = scattered(kv, tokens, rng.randrange(1000))
    return np.array(rng.choice([pages, sorted(pages), range(len(pages))]), dtype=np.int64)


def in_place(route, wanted, source, destination, limit):
    for piece in route.cut_by_tokens(wanted, limit):
        tables = (
            t[route.positions(side, piece)] for side, (_, t) in enumerate((source, destination))
        )
        for address, target, length in zip(*route.plan(piece, *tables), strict=True):
            ctypes.memmove(int(target), int(address), int(length))
            yield length


def staged(copier):
    def move(route, wanted, source, destination, limit):
        sender, receiver = (copier(kv.cache, SETTINGS) for kv, _ in (source, destination))
        for piece in route.cut_by_buffers(wanted, limit):
            assert route.size(piece) <= limit
            ours = route.rows(SOURCE, piece, source[1][route.positions(SOURCE, piece)])
            ctypes.memmove(receiver.staging.address, sender.gather(ours, 0), route.size(piece))
            table = destination[1][route.positions(DESTINATION, piece)]
            receiver.scatter(route.rows(DESTINATION, piece, table), 0)
            yield route.size(piece)

    return move


@pytest.mark.parametrize(
    "move", [in_place, staged(HostCopier), staged(TorchCopier)], ids=["in place", "numpy", "torch"]
)
def test_each_wanted_byte_moves_once_and_no_other_is_touched(move):
    for seed in range(200):
        rng = random.Random(seed)
        shape = {"layers": rng.randint(1, 3), "heads": rng.randint(1, 3), "dim": rng.choice([1, 4])}
        source, destination = draw_cache(rng, **shape), draw_cache(rng, **shape)
        tokens = rng.randint(1, 50)
        have = rng.randrange(0, tokens, destination.page_tokens)
        ours, theirs = draw_table(rng, source, tokens), draw_table(rng, destination, tokens)
        source.fill(ours, tokens)
        route = Route(source.cache._layout, destination.cache._layout)
        ends, limit = ((source, ours), (destination, theirs)), rng.choice([64, 500, 4096])

        moved = sum(move(route, route.whole(have, tokens), *ends, limit))

        assert destination.holds(theirs, tokens, have=have), seed
        assert moved == destination.written() == source.bytes_of(tokens - have), seed


@pytest.mark.parametrize(
    ("axes", "ours", "theirs", "ranges"),
    [
        (AXES, [0, 1, 2, 3], [4, 5, 6, 7], 4),  # one for each of two layers' keys and values
        (AXES, [0, 1, 2, 3], [4, 5, 9, 10], 8),
        (AXES, [3, 2, 1, 0], [7, 6, 5, 4], 4),
        (AXES, [0, 2, 4, 6], [4, 5, 6, 7], 16),
        ("page kv token head dim", [0, 2, 4, 6], [4, 5, 6, 7], 8),
        ("page layer kv head token dim", [0, 2, 4, 6], [4, 5, 6, 7], 4),
        ("page layer kv head token dim", [0, 1, 2, 3], [4, 5, 6, 7], 1),
    ],
)
def test_ranges_that_are_adjacent_on_both_sides_merge(axes, ours, theirs, ranges):
    route = Route(Kv(axes=axes).cache._layout, Kv(axes=axes).cache._layout)
    piece, tables = route.whole(0, 32), (np.array(ours), np.array(theirs))
    assert len(route.plan(piece, *tables).lengths) == ranges
    if ours == sorted(ours):
        assert route.estimate_ranges(piece, sum(map(count_runs, tables)) - 1) == ranges


def test_a_range_never_spans_two_allocations_that_happen_to_touch():
    def adjacent():
        halves = [torch.from_numpy(half) for half in np.zeros((2, 1, 4, 8), np.uint8)]
        return akv.Cache.from_tensors(halves, "page token dim")._layout

    route = Route(adjacent(), adjacent())
    assert route.plan(route.whole(0, 4), np.array([0]), np.array([0])).lengths.tolist() == [32, 32]


def test_every_obstacle_is_named():
    reasons = obstacles(Kv(layers=2).cache._layout, Kv(layers=1, heads=4).cache._layout)
    assert len(reasons) == 4
    assert "'head': 2} on the sender" in reasons[0]
    assert reasons[3] == "the receiver has no layer 1 value"
