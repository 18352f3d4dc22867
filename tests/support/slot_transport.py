"""Shared slots as a transport, so that the conformance suite can drive them.

In a runtime the copy engines gather into the slots and scatter from them. Here the slots mirror the
receiver's regions, and these classes make the two copies.
"""

import ctypes
from dataclasses import replace

import msgspec

from akv.backends import Transport, merged
from akv.copy.shared_slots import SharedInlet, SharedOutlet, shared_slots


def create(spec):
    if spec.options:
        raise ValueError("shared slots have no options")
    path = replace(shared_slots(0), open_inlet=Inlet, open_outlet=lambda _: Outlet())
    return Transport([path], "cpu", True)


def copy(sources, destinations):
    for (starts, targets), lengths in map(merged, sources, destinations):
        for each in zip(targets.tolist(), starts.tolist(), lengths.tolist(), strict=True):
            ctypes.memmove(*each)


def moved(blocks, distance):
    return [block._replace(bases=block.bases + distance) for block in blocks]


class Inlet(SharedInlet):
    def __init__(self, regions):
        self.first = min((address for address, _ in regions), default=0)
        super().__init__(max(map(sum, regions), default=1) - self.first)
        self.metadata = msgspec.msgpack.encode([self.first, self.metadata])

    def accept(self, signals):
        return Reader(super().accept(signals), self.address - self.first)


class Reader:
    def __init__(self, reader, distance):
        self.reader, self.distance, self.close = reader, distance, reader.close

    def poll(self, locate):
        signals = self.reader.poll(locate)
        for blocks in filter(None, map(locate, signals)):
            copy(moved(blocks, self.distance), blocks)
        return signals


class Outlet(SharedOutlet):
    def connect(self, signals, metadata):
        first, metadata = msgspec.msgpack.decode(metadata)
        return Writer(super().connect(signals, metadata), first)


class Writer:
    def __init__(self, writer, first):
        self.writer, self.first = writer, first

    def __getattr__(self, name):
        return getattr(self.writer, name)

    def write(self, sources, destinations, signal):
        copy(sources, moved(destinations, self.writer.address - self.first))
        self.writer.write([], [], signal)
