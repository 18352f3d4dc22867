"""`Copy` against a reference that lists every byte."""

import random

import numpy as np
import pytest

from akv.backends import Block
from akv.planning.description import NO_LAYER, Copy


def addresses(blocks):
    return [
        base + offset + byte
        for bases, offsets, width in blocks
        for base in bases.tolist()
        for offset in offsets.tolist()
        for byte in range(width)
    ]


class Case:
    """A copy, and for each of its bytes the address, the layer, and what starts there."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        drawn = []
        for number in range(rng.randint(1, 4)):
            bases = np.array(rng.sample(range(9), rng.randint(1, 4))) * 1000 + number * 10_000
            offsets = np.array(rng.sample(range(9), rng.randint(1, 4))) * 10
            layers = sorted(rng.choices(range(9), k=len(bases)))
            drawn.append((Block(bases, offsets, rng.choice([1, 3, 10])), layers))
        self.copy = Copy(drawn)
        self.addresses, self.layers, self.bases, self.fragments = [], [], [], []
        drawn.sort(key=lambda each: len(addresses(each[:1])))
        for (bases, offsets, width), layers in drawn:
            for base, layer in zip(bases.tolist(), layers, strict=True):
                self.bases.append(len(self.addresses))
                for offset in offsets.tolist():
                    self.fragments.append(len(self.addresses))
                    self.addresses += range(base + offset, base + offset + width)
                    self.layers += [layer] * width
        self.size = len(self.addresses)

    def spans(self):
        yield 0, self.size
        for _ in range(40):
            yield sorted(self.rng.sample(range(self.size + 1), 2))


@pytest.fixture(scope="module")
def cases():
    return [Case(seed) for seed in range(100)]


def test_any_two_positions_name_the_bytes_between_them(cases):
    for case in cases:
        assert case.copy.size == case.size
        for start, stop in case.spans():
            blocks = case.copy.between(start, stop)
            assert addresses(blocks) == case.addresses[start:stop]
            assert all(block.size for block in blocks)
            assert len(blocks) <= len(case.copy.blocks) + 4  # two more at each end


def test_packed_blocks_lie_end_to_end(cases):
    for case in cases:
        for start, stop in case.spans():
            packing = case.copy.packed(start, stop, 700)
            assert addresses(block for block, _ in packing) == case.addresses[start:stop]
            in_slot = addresses(block.packed_at(address) for block, address in packing)
            assert in_slot == list(range(700, 700 + stop - start))


def test_a_chunk_stops_between_bases_or_else_between_fragments_or_else_anywhere(cases):
    for case in cases:
        for start, stop in case.spans():
            kinds = [*case.bases, case.size], case.fragments, [stop]
            fitting = ([each for each in kind if start < each <= stop] for kind in kinds)
            assert case.copy.cut(start, stop - start) == max(next(filter(None, fitting)))
        assert case.copy.cut(0, case.size + 1) == case.size


def test_the_first_lacking_layer_is_the_lowest_of_any_byte_to_come(cases):
    for case in cases:
        for position in range(case.size + 1):
            expected = min(case.layers[position:], default=NO_LAYER)
            assert case.copy.first_lacking(position) == expected


def test_reach_covers_as_many_ranges_as_it_is_asked_for(cases):
    for case in cases:
        widths = [block.width for block in case.copy.blocks]
        edges = [*case.fragments, case.size]
        for number, start in enumerate(case.fragments):
            for ranges in 1, 2, 7, 1000:
                stop = edges[min(number + ranges, len(edges) - 1)]
                assert case.copy.reach(start, ranges, widths) == stop - start


def test_reach_makes_progress_from_inside_a_range(cases):
    for case in cases:
        widths = [block.width for block in case.copy.blocks]
        for start in range(case.size):
            stop = start + case.copy.reach(start, 3, widths)
            assert start < stop <= case.size
            assert sum(start < edge < stop for edge in case.fragments) <= 3
