"""The planner and both copiers, against an oracle that indexes one logical tensor."""

import ctypes
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch

import akv
from akv.backends import merged
from akv.cache.device import HOST
from akv.cache.pages import destination_tables, source_tables
from akv.copy.device import DeviceCopier
from akv.copy.host import HostCopier
from akv.planning.assignment import assign
from akv.planning.description import NO_LAYER, range_sizes
from akv.planning.group_plan import DESTINATION, SOURCE, Tile, count_runs
from akv.planning.peer_plan import PeerPlan, obstacles
from tests.support.caches import AXES, Kv
from tests.support.models import Family, Part, Topology, attention, draw_have, draw_model, logical

pytestmark = pytest.mark.host_only  # it moves bytes with `memmove`

SLOT = np.zeros(1 << 16, np.uint8)
CONTEXTS = 1, 1, 1, 2, 2, 3


def write(sources, destinations):
    """Do what a transport does."""
    for source, destination in zip(sources, destinations, strict=True):
        assert [*map(len, source[:2]), source.width] == [*map(len, destination[:2]), destination[2]]
        (addresses, targets), lengths = merged(source, destination)
        for each in zip(targets.tolist(), addresses.tolist(), lengths.tolist(), strict=True):
            ctypes.memmove(*each)


def in_place(source, destination, start, stop):
    write(source.between(start, stop), destination.between(start, stop))


def gathered(copier, source, destination, start, stop):
    copier.gather(source.packed(start, stop, SLOT.ctypes.data))
    copier.scatter(destination.packed(start, stop, SLOT.ctypes.data))


def packed(source, destination, start, stop):
    packing = source.packed(start, stop, SLOT.ctypes.data)
    write([block for block, _ in packing], [block.packed_at(at) for block, at in packing])
    HostCopier().scatter(destination.packed(start, stop, SLOT.ctypes.data))


MOVES = {
    "in place": in_place,
    "gathered on the host": partial(gathered, HostCopier()),
    "gathered on a device": partial(gathered, DeviceCopier(HOST, HOST)),
    "written into a slot": packed,
}


def tiles_of(shares, have, tokens):
    for group_plan, pairs in shares:
        start = have[group_plan.group_numbers[DESTINATION]]
        for tile in group_plan.wanted(pairs, start, tokens, tokens):
            yield from group_plan.cut(tile)


def chunks_of(copy, limit):
    start = 0
    while start < copy.size:
        stop = copy.cut(start, limit)
        assert 0 < stop - start <= limit
        yield start, stop
        start = stop


@pytest.mark.parametrize("move", MOVES)
def test_each_wanted_byte_has_one_writer_and_no_other_is_touched(move, monkeypatch):
    for seed in range(60):
        rng = random.Random(f"{move}/{seed}")
        monkeypatch.setattr("akv.planning.group_plan.MAX_OFFSETS", rng.choice([40, 1 << 20]))
        model, tokens = draw_model(rng), rng.randint(1, 48)
        tensors, sources = logical(model, tokens), []
        ours, theirs = (Topology.draw(rng, model, CONTEXTS) for _ in range(2))
        for rank in ours.build(model, rng.random()):
            rank.store(tensors, given := rank.draw_tables(tokens))
            sources.append((rank, source_tables(given, rank.cache.internals.layout, tokens)))
        for number, rank in enumerate(theirs.build(model, rng.random())):
            given, have = rank.draw_tables(tokens), draw_have(rng, rank, tokens)
            layout, spaces = rank.cache.internals.layout, rank.cache.internals.leases.spaces
            tables, haves = destination_tables(given, layout, spaces, tokens, have)
            layouts = [each.cache.internals.layout for each, _ in sources]
            assert not any(obstacles(each, layout) for each in layouts), seed
            plans = [PeerPlan(each, layout) for each in layouts]
            assignment = assign(plans, layout, number)
            assert not assignment.obstacles, seed
            moved, limit = 0, rng.choice([201, 4096, len(SLOT)])
            for plan, (_, sent), shares in zip(plans, sources, assignment.shares, strict=True):
                tiles, sides = list(tiles_of(shares, haves, tokens)), []
                for side, each in (SOURCE, sent), (DESTINATION, tables):
                    pages = plan.pages(side, tiles, each)
                    assert all(min(some) >= 0 for some in pages), seed
                    sides.append(plan.describe(side, tiles, pages))
                    assert sides[-1].size == plan.size(tiles), seed
                for start, stop in chunks_of(sides[SOURCE], limit):
                    MOVES[move](*sides, start, stop)
                    moved += stop - start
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


class Whole:
    """The copy of a whole request between two caches of one group."""

    def __init__(self, source, destination, tokens, *tables):
        plan = PeerPlan(source.internals.layout, destination.internals.layout)
        (self.group_plan,), self.tables = plan.groups, [np.array(table) for table in tables]
        (self.tile,) = self.group_plan.wanted((0, len(self.group_plan.pairs)), 0, tokens, tokens)
        self.sides = [
            plan.describe(side, [self.tile], [table]) for side, table in enumerate(self.tables)
        ]

    def lengths(self):
        pairs = zip(*(side.blocks for side in self.sides), strict=True)
        return [length for pair in pairs for length in merged(*pair)[1].tolist()]


@pytest.mark.parametrize(
    ("axes", "ours", "theirs", "ranges"),
    [
        (AXES, [0, 1, 2, 3], [4, 5, 6, 7], 4),  # one for each of two layers' keys and values
        (AXES, [0, 1, 2, 3], [4, 5, 9, 10], 8),
        (AXES, [0, 2, 4, 6], [4, 5, 6, 7], 16),
        ("page kv token head dim", [0, 2, 4, 6], [4, 5, 6, 7], 8),
        ("page layer kv head token dim", [0, 2, 4, 6], [4, 5, 6, 7], 4),
        ("page layer kv head token dim", [0, 1, 2, 3], [4, 5, 6, 7], 1),
        (AXES, [3, 2, 1, 0], [7, 6, 5, 4], 16),  # pages travel in the order of their tokens
    ],
)
def test_ranges_that_are_adjacent_on_both_sides_merge(axes, ours, theirs, ranges):
    whole = Whole(Kv(axes=axes).cache, Kv(axes=axes).cache, 32, ours, theirs)
    assert len(whole.lengths()) == ranges
    runs = [count_runs(whole.tables[SOURCE])]
    assert whole.group_plan.estimate_ranges(whole.tile, runs, whole.tables[1:]) == ranges
    assert range_sizes(*whole.sides) == [Kv().bytes_of(32) // ranges]


@pytest.mark.parametrize(
    ("ours", "theirs", "bases", "pages_wide"),
    [
        (AXES, AXES, 8, 1),
        ("page kv token head dim", "page kv token head dim", 4, 2),
        ("page kv token head dim", AXES, 8, 1),
        ("page layer kv token head dim", "page layer kv token head dim", 1, 8),
        ("page layer kv token head dim", "page kv token head dim", 4, 2),
    ],
)
def test_buffers_that_are_adjacent_on_both_sides_are_one(ours, theirs, bases, pages_wide):
    caches = (Kv(layers=4, axes=axes).cache for axes in (ours, theirs))
    for side in Whole(*caches, 24, [0, 2, 4], [9, 7, 5]).sides:
        [block] = side.blocks
        assert (len(block.bases), len(block.offsets), block.width) == (bases, 3, pages_wide * 512)


def test_a_description_grows_with_layers_plus_pages_and_not_with_their_product():
    caches = (Kv(pages=512, layers=80, heads=1, dim=1).cache for _ in range(2))
    tables = (np.random.default_rng(seed).permutation(512) for seed in range(2))
    for side in Whole(*caches, 512 * 8, *tables).sides:
        assert [(len(block.bases), len(block.offsets)) for block in side.blocks] == [(160, 512)]


def test_the_example_in_the_planners_docstring():
    def cache():
        return akv.Cache.from_tensors(torch.zeros(2, 10, 4, 25), "layer page token dim")

    whole = Whole(cache(), cache(), 8, [7, 2], [3, 4])
    assert whole.tile == Tile(group=0, first_pair=0, stop_pair=2, first_unit=0, stop_unit=8)
    for side, expected in zip(whole.sides, ([2800, 800], [1200, 1600]), strict=True):
        [(bases, offsets, width)] = side.blocks
        assert (len(bases), offsets.tolist(), width) == (2, expected, 400)


def test_a_tile_is_cut_until_its_description_is_small_enough(monkeypatch):
    monkeypatch.setattr("akv.planning.group_plan.MAX_OFFSETS", 10)
    whole = Whole(Kv().cache, Kv(axes="kv page head token dim").cache, 32, range(4), range(4))
    [block] = whole.sides[SOURCE].blocks
    assert whole.group_plan.offsets(whole.tile) >= len(block.offsets) == 64
    tiles = whole.group_plan.cut(whole.tile)
    assert [unit for tile in tiles for unit in range(*tile[3:])] == list(range(32))
    for tile in tiles:
        pages = whole.group_plan.pages(SOURCE, tile, whole.tables[:1])
        blocks = whole.group_plan.blocks(SOURCE, tile, pages)
        assert sum(len(each.offsets) for each, _ in blocks) <= 10


def latents(rows, ranks=1, interleave=1, pages=512):
    """The first of `ranks` that take tokens in turn. It has `rows` of each page in 4 layers."""
    shards = {"token": (0, ranks * interleave)}
    tensor, axes = torch.zeros(4, pages, rows, 2), "layer page token dim"
    return akv.Cache(akv.Group(akv.Buffers(tensor, axes, shards=shards, interleave=interleave)))


@pytest.mark.parametrize(
    ("ours", "theirs", "fragments", "tokens_wide"),
    [
        ((16,), (8, 2), 512, 1),
        ((16,), (16, 2, 4), 128, 4),
        ((16, 2, 16), (64,), 32, 16),
        ((16, 2), (16, 2), 32, 16),  # equal shards move whole pages, whatever their interleave
        ((16, 2), (16, 4), 256, 1),
    ],
)
def test_a_token_shard_is_one_block_of_fragments_as_wide_as_both_sides_allow(
    ours, theirs, fragments, tokens_wide
):
    tables = (np.random.default_rng(seed).permutation(512) for seed in range(2))
    for side in Whole(latents(*ours), latents(*theirs), 1024, *tables).sides:
        [(bases, offsets, width)] = side.blocks
        assert (len(bases), len(offsets), width) == (4, fragments, 8 * tokens_wide)


@pytest.mark.usefixtures("no_collections")
def test_planning_an_interleave_of_one_takes_no_more_calls_for_more_tokens():
    def calls(tokens):
        caches, counted = (latents(16), latents(16, 2)), []
        sys.setprofile(lambda *_: counted.append(None))
        try:
            Whole(*caches, tokens, range(512), range(512))
        finally:
            sys.setprofile(None)
        return len(counted)

    calls(8192)  # fills the tables of what has been worked out
    assert calls(8192) == calls(1024)


def test_the_pages_that_a_grant_lists_between_a_sources_tokens_count_against_its_size(monkeypatch):
    monkeypatch.setattr("akv.planning.group_plan.MAX_OFFSETS", 32)
    whole = Whole(latents(4, 8), latents(1), 512, range(512), range(512))
    for tile in whole.group_plan.cut(whole.tile):
        assert len(whole.group_plan.pages(DESTINATION, tile, whole.tables[1:])) <= 32


@pytest.mark.parametrize("apart", [(), (SOURCE,), (DESTINATION,), (SOURCE, DESTINATION)], ids=str)
def test_a_range_never_spans_two_allocations_that_happen_to_touch(apart):
    def adjacent(side):
        memory = np.zeros((2, 1, 4, 8), np.uint8)
        halves = map(torch.from_numpy, memory) if side in apart else torch.from_numpy(memory)
        return akv.Cache.from_tensors(list(halves), "page token dim")

    whole = Whole(adjacent(SOURCE), adjacent(DESTINATION), 4, [0], [0])
    assert whole.lengths() == ([32, 32] if apart else [64])


@pytest.mark.parametrize("tokens", [24, 21])
@pytest.mark.parametrize("axes", [AXES, "page kv head token dim", "page layer kv token head dim"])
def test_every_layer_below_the_first_that_is_lacking_has_arrived(axes, tokens):
    source, destination = Kv(layers=4, axes=axes), Kv(layers=4, axes=axes)
    source.fill(ours := [5, 1, 2], tokens)
    whole = Whole(source.cache, destination.cache, tokens, ours, theirs := [3, 4, 9])
    seen = []
    for start, stop in chunks_of(whole.sides[SOURCE], 333):
        in_place(*whole.sides, start, stop)
        seen.append(lacking := whole.sides[DESTINATION].first_lacking(stop))
        assert destination.holds(theirs, tokens, layers=range(min(lacking, 4)))
    # Layers that lie side by side in each page travel as one, so they are complete together.
    stages = [0, NO_LAYER] if "layer" in axes else [0, 1, 2, 3, NO_LAYER]
    assert seen == sorted(seen)
    assert sorted(set(seen)) == stages


@pytest.mark.parametrize(
    ("part", "senders", "receivers"),
    [(Part("", {"dim": 4}), 4, 1), (Part("", {"dim": 4}), 4, 4), (attention(heads=2), 8, 2)],
    ids=["a latent to one", "a latent to four", "replicated heads"],
)
def test_replicas_carry_equal_shares_of_one_request(part, senders, receivers):
    model = [Family("all", list(range(8)), [part])]
    sources = [rank.cache.internals.layout for rank in Topology(senders).build(model, 0)]
    loads = np.zeros(senders, int)
    for number, rank in enumerate(Topology(receivers).build(model, 1)):
        layout = rank.cache.internals.layout
        assignment = assign([PeerPlan(source, layout) for source in sources], layout, number)
        loads += [sum(stop - first for _, (first, stop) in shares) for shares in assignment.shares]
    assert loads.min() == loads.max() > 0
