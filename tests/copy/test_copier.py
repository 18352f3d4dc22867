"""Both copiers against a plain reference, on host memory."""

import random
import traceback

import numpy as np
import pytest
import torch

from akv.backends import Block, merged
from akv.cache.device import HOST
from akv.copy import indices
from akv.copy.copier import copier_for
from akv.copy.device import DeviceCopier
from akv.copy.host import SHORT_COPY, HostCopier, host_bytes
from akv.copy.runs import runs_of
from akv.copy.slots import ALIGNMENT, HostSlots

WIDTHS = 1, 3, 8, 24, 255, 256, 1000, 4096, 4099, 16384, 40_001, 65536
SIDES = {"below": [0], "above": [1], "both": [0, 1]}


def with_slots_on_the_device():
    copier = DeviceCopier(HOST, HOST)
    copier._crosses = False
    return copier


COPIERS = {
    "host": lambda: copier_for(HOST, HOST),
    "device to host": lambda: DeviceCopier(HOST, HOST),
    "within a device": with_slots_on_the_device,
}


class Case:
    """One array: tensors, a slot, and more tensors. Blocks are drawn with offsets into it."""

    def __init__(self, seed, sides, size):
        self.rng = rng = random.Random(f"{seed}/{sides}/{size}")
        self.unit = rng.choice([1, 1, 2, 64, 4096])  # all addresses are multiples of it
        self.sides, self.used, self.slot_bytes, drawn = SIDES[sides], [0, 0], 0, []
        shapes = [self.draw_shape(size) for _ in range(rng.randint(1, 2))]
        gaps = rng.choice([[0], [1], [0, 1, 5]])
        for shape in shapes * rng.choice([1, 1, 2, 4]):
            drawn.append((*self.draw_block(*shape), self.slot_bytes))
            self.slot_bytes += shape[0] * len(shape[1]) * shape[2] + rng.choice(gaps) * self.unit
        self.slot = self.rounded(self.used[0] + 1)
        firsts = 0, self.rounded(self.slot + self.slot_bytes + 1)
        size = firsts[1] + self.used[1] + 64
        memory = np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size + 4096)), np.uint8)
        skew = -memory.ctypes.data % 4096 if self.unit > 1 else rng.randrange(64)
        self.memory = memory[skew:][:size]
        self.origin = origin = self.memory.ctypes.data
        self.packing = [
            (
                Block(np.array([origin + firsts[side] + at for side, at in bases]), offsets, width),
                origin + self.slot + place,
            )
            for bases, offsets, width, place in drawn
        ]

    def rounded(self, size):
        return size + -size % self.unit

    def draw_shape(self, size):
        width = self.rng.choice([width for width in WIDTHS if size // 6000 <= width <= size])
        bases = self.rng.choice([1, 2, 7, 600])
        bases = min(bases, size // width)
        fragments, step = size // width // bases, self.rounded(width + self.rng.choice([0, 0, 5]))
        return bases, np.array(self.rng.sample(range(1, fragments + 3), fragments)) * step, width

    def draw_block(self, count, offsets, width):
        bases = []
        for _ in range(count):
            side = self.rng.choice(self.sides)
            bases.append((side, self.used[side]))
            self.used[side] += self.rounded(int(offsets.max()) + width)
        self.rng.shuffle(bases)
        return bases, offsets, width

    def fragments(self):
        """Yield where each fragment is in its tensor, and where in the slot."""
        for (bases, offsets, width), address in self.packing:
            place = address - self.origin
            for base in bases.tolist():
                for offset in offsets.tolist():
                    start = base + offset - self.origin
                    yield slice(start, start + width), slice(place, place + width)
                    place += width


def cases(sides):
    yield from (Case(seed, sides, 300) for seed in range(20))
    yield from (Case(seed, sides, 70_000) for seed in range(15))
    yield from (Case(seed, sides, SHORT_COPY * 5 // 4) for seed in range(15))


@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize("copier", COPIERS)
def test_a_gather_packs_every_fragment_and_writes_nothing_outside_its_slot(copier, sides):
    for number, case in enumerate(cases(sides)):
        before = case.memory.copy()
        COPIERS[copier]().gather(case.packing)
        for paged, packed in case.fragments():
            assert case.memory[packed].tobytes() == before[paged].tobytes(), number
        for outside in slice(case.slot), slice(packed.stop, None):
            assert np.array_equal(case.memory[outside], before[outside]), number


@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize("copier", COPIERS)
def test_a_scatter_writes_its_fragments_and_no_other_byte(copier, sides):
    for number, case in enumerate(cases(sides)):
        expected = case.memory.copy()
        for paged, packed in case.fragments():
            expected[paged] = expected[packed]
        COPIERS[copier]().scatter(case.packing)
        assert np.array_equal(case.memory, expected), number


@pytest.mark.parametrize("copier", [HostCopier(), DeviceCopier(HOST, HOST)], ids=["host", "device"])
def test_one_long_range_of_odd_length_goes_to_a_slot_and_back(copier):
    size, slots = 3 * SHORT_COPY + 17, HostSlots(2, 4 * SHORT_COPY, HOST)
    source = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    target = torch.zeros(size + 2, dtype=torch.uint8)
    copier.gather([(Block.at(source.ctypes.data, size), slots.address_of(1))])
    copier.scatter([(Block.at(target.data_ptr() + 1, size), slots.address_of(1))])
    assert slots.address % ALIGNMENT == 0
    assert np.array_equal(host_bytes(slots.address_of(1), size), source)
    assert target.numpy().tobytes() == b"\0" + source.tobytes() + b"\0"


def test_blocks_of_one_shape_at_one_pitch_are_one_run():
    wide, narrow = Block.at(4096, 100), Block.at(8192, 10)
    packing = [(wide, 0), (narrow, 100), (wide, 128), (narrow, 228), (wide, 256), (wide, 400)]
    runs = sorted((run.address, run.pitch, run.parts) for run in runs_of(packing))
    assert runs == [(0, 128, 3), (100, 128, 2), (400, 100, 1)]


@pytest.mark.parametrize(("outer", "inner"), [(1, 1), (3, 501), (501, 1), (70, 16), (2, 1500)])
def test_sums_in_batches_are_those_of_numpy(outer, inner):
    a, b = (np.random.default_rng(n).integers(-(2**40), 2**40, n) for n in (outer, inner))
    assert np.array_equal(sums := indices.sums(a, b), np.add.outer(a, b).ravel())
    assert np.array_equal(indices.divided(indices.rebased(sums, 5), 12), (sums - 5) // 12)
    assert indices.bits_of(sums, 5) == np.bitwise_or.reduce(sums - 5)


def test_ranges_are_joined_only_where_both_sides_are_adjacent():
    ours = Block(np.array([1000, 2000]), np.array([0, 10, 20, 50]), 10)
    theirs = Block(np.array([5000, 7000]), np.array([0, 10, 30, 40]), 10)
    (sources, targets), lengths = merged(ours, theirs)
    assert sources.tolist() == [1000, 1020, 1050, 2000, 2020, 2050]
    assert targets.tolist() == [5000, 5030, 5040, 7000, 7030, 7040]
    assert lengths.tolist() == [20, 10, 10] * 2


def test_a_traceback_from_within_a_copy_can_show_its_variables(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache, slot = np.zeros(1 << 16, np.uint8), np.zeros(1 << 16, np.uint8)
    block = Block(np.array([cache.ctypes.data]), np.arange(1024) * 64, 8)
    monkeypatch.setattr("akv.copy.host.paired_batches", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        HostCopier().gather([(block, slot.ctypes.data)])
    shown = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert shown.stack[-2].locals["paged"] == "<a view of raw addresses>"
