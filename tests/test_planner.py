"""The planner and both copiers, against an oracle that indexes one logical tensor."""

import ctypes
import random

import numpy as np
import pytest
import torch

import akv
from akv.cache.pages import destination_tables, source_tables
from akv.planning.leg import DESTINATION, SOURCE, count_runs
from akv.planning.route import Route, obstacles
from akv.planning.shares import deal
from akv.runtime.copying import HostCopier
from akv.runtime.device_copying import DeviceCopier
from tests.support.caches import AXES, Kv
from tests.support.models import Family, Part, Topology, attention, draw_have, draw_model, logical

pytestmark = pytest.mark.host_only  # it moves bytes with `memmove`

SETTINGS = akv.Settings(staging_bytes=8192, slot_bytes=4096)


def copy(ranges):
    for address, target, length in zip(*ranges, strict=True):
        ctypes.memmove(int(target), int(address), int(length))


def in_place(leg, piece, pages, copiers):
    ranges = leg.plan(piece, *pages)
    assert ranges.lengths.sum() == leg.spans(piece, pages[DESTINATION]).lengths.sum()
    copy(ranges)


def gathered(leg, piece, pages, copiers):
    slot = copiers[SOURCE].gather(leg.rows(SOURCE, piece, pages[SOURCE]), 0)
    copy(([slot], [copiers[DESTINATION].staging.address], [leg.size(piece)]))
    copiers[DESTINATION].scatter(leg.rows(DESTINATION, piece, pages[DESTINATION]), 0)


def packed(leg, piece, pages, copiers):
    copy(leg.pack(piece, pages[SOURCE], copiers[DESTINATION].staging.address))
    copiers[DESTINATION].scatter(leg.rows(DESTINATION, piece, pages[DESTINATION]), 0)


def pieces_of(share, have, tokens, limit, staged):
    leg, pairs = share
    queue = leg.wanted(pairs, have[leg.homes[DESTINATION]], tokens, tokens)
    while queue:
        piece, *rest = leg.cut(queue.pop(), limit, staged=staged)
        assert leg.size(piece) <= max(limit, leg.widest_cell)
        queue += rest
        yield piece


@pytest.mark.parametrize(
    ("move", "copier"),
    [
        (in_place, HostCopier),
        (gathered, HostCopier),
        (gathered, DeviceCopier),
        (packed, HostCopier),
    ],
)
def test_each_wanted_byte_has_one_writer_and_no_other_is_touched(move, copier, request):
    for seed in range(60):
        rng = random.Random(f"{request.node.name}/{seed}")
        model, tokens = draw_model(rng), rng.randint(1, 48)
        tensors, sources = logical(model, tokens), []
        for rank in Topology.draw(rng, model).build(model, rng.random()):
            rank.store(tensors, given := rank.draw_tables(tokens))
            tables = source_tables(given, rank.cache._layout, tokens)
            sources.append((rank.cache._layout, tables, copier(rank.cache, SETTINGS)))
        for number, rank in enumerate(Topology.draw(rng, model).build(model, rng.random())):
            given, have, layout = (
                rank.draw_tables(tokens),
                draw_have(rng, rank, tokens),
                rank.cache._layout,
            )
            tables, haves = destination_tables(
                given, layout, rank.cache._lender.spaces, tokens, have
            )
            assert not any(obstacles(source, layout) for source, _, _ in sources), seed
            dealt = deal([Route(source, layout) for source, _, _ in sources], layout, number)
            assert not dealt.obstacles, seed
            moved, limit, ours = 0, rng.choice([200, 4096]), copier(rank.cache, SETTINGS)
            for (_, their_tables, theirs), shares in zip(sources, dealt.shares, strict=True):
                for share in shares:
                    for piece in pieces_of(share, haves, tokens, limit, move is not in_place):
                        sides = enumerate([their_tables, tables])
                        pages = [share.leg.pages(side, piece, each) for side, each in sides]
                        assert min(map(min, pages)) >= 0, seed
                        move(share.leg, piece, pages, (theirs, ours))
                        moved += share.leg.size(piece)
            assert rank.check(tensors, given, tokens, have) == moved, seed


@pytest.mark.parametrize("flaw", ["a missing token", "a stray byte", "the last page"])
def test_the_oracle_notices(flaw):
    model = [Family("full", [0], [attention()])]
    (rank,), tensors = Topology().build(model, 0), logical(model, 5)
    tables = rank.draw_tables(5)
    rank.store(tensors, tables, lambda _, token: token != 3 or flaw != "a missing token")
    if flaw == "a stray byte":
        rank.storage[0].flat[np.argmax(rank.storage[0] == -1)] = 0
    if flaw == "the last page":
        rank.store(tensors, {"full": [rank.cache.pages - 1] * 5})
    with pytest.raises(AssertionError, match=r"missing|outside"):
        rank.check(tensors, tables, 5)


def whole(source, destination, tokens):
    (leg,) = Route(source._layout, destination._layout).legs
    (piece,) = leg.wanted((0, len(leg.pairs)), 0, tokens, tokens)
    return leg, piece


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
    leg, piece = whole(Kv(axes=axes).cache, Kv(axes=axes).cache, 32)
    tables = np.array(ours), np.array(theirs)
    assert len(leg.plan(piece, *tables).lengths) == ranges
    if ours == sorted(ours):
        assert leg.estimate_ranges(piece, [count_runs(tables[0])], tables[1:]) == ranges


def test_a_range_never_spans_two_allocations_that_happen_to_touch():
    def adjacent():
        halves = [torch.from_numpy(half) for half in np.zeros((2, 1, 4, 8), np.uint8)]
        return akv.Cache.from_tensors(halves, "page token dim")

    leg, piece = whole(adjacent(), adjacent(), 4)
    assert leg.plan(piece, np.array([0]), np.array([0])).lengths.tolist() == [32, 32]


@pytest.mark.parametrize(
    ("part", "senders", "receivers"),
    [(Part("", {"dim": 4}), 4, 1), (Part("", {"dim": 4}), 4, 4), (attention(heads=2), 8, 2)],
    ids=["a latent to one", "a latent to four", "replicated heads"],
)
def test_replicas_carry_equal_shares_of_one_request(part, senders, receivers):
    model = [Family("all", list(range(8)), [part])]
    sources = [rank.cache._layout for rank in Topology(senders).build(model, 0)]
    loads = np.zeros(senders, int)
    for number, rank in enumerate(Topology(receivers).build(model, 1)):
        layout = rank.cache._layout
        dealt = deal([Route(source, layout) for source in sources], layout, number)
        loads += [sum(stop - first for _, (first, stop) in shares) for shares in dealt.shares]
    assert loads.min() == loads.max() > 0
