"""Arithmetic on arrays of indices, in batches so small that NumPy keeps the GIL."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from akv.cache.layout import Ints

KEEPS_GIL = 500
"""NumPy's indexing and arithmetic release the GIL for more elements than this."""


def paired_batches(rows: Ints, packed: NDArray[Any]) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """Cut two arrays of the same shape into batches for which NumPy keeps the GIL."""
    if (step := KEEPS_GIL * len(rows) // rows.size) == 0:
        for pair in zip(rows, packed, strict=True):
            yield from paired_batches(*pair)
        return
    for start in range(0, len(rows), step):
        yield rows[start : start + step], packed[start : start + step]


def sums(outer: Ints, inner: Ints) -> Ints:
    """Add each of `inner` to each of `outer` in turn."""
    if len(outer) * len(inner) <= KEEPS_GIL:
        return (outer[:, None] + inner).ravel()
    table = np.empty((len(outer), len(inner)), np.int64)
    # NumPy is several times faster along the longer axis.
    few, many, out = (outer, inner, table) if len(outer) <= len(inner) else (inner, outer, table.T)
    for left in range(0, len(many), KEEPS_GIL):
        batch, part = many[left : left + KEEPS_GIL], out[:, left : left + KEEPS_GIL]
        if (step := KEEPS_GIL // len(batch)) < 4:
            for number, line in zip(few[:, None], part, strict=True):
                np.add(batch, number, line)
        else:
            for top in range(0, len(few), step):
                np.add(few[top : top + step, None], batch, part[top : top + step])
    return table.ravel()


def rebased(numbers: Ints, origin: int) -> Ints:
    return _joined([part - origin for part in batches(numbers)])


def divided(numbers: Ints, divisor: int) -> Ints:
    return _joined([part // divisor for part in batches(numbers)])


def bits_of(numbers: Ints, origin: int = 0) -> int:
    """Return the bitwise or of `numbers - origin`."""
    bits = 0
    for part in batches(numbers):
        bits |= int(np.bitwise_or.reduce(part - origin if origin else part))
    return bits


def batches(numbers: Ints) -> list[Ints]:
    if len(numbers) <= KEEPS_GIL:
        return [numbers]
    return [numbers[start : start + KEEPS_GIL] for start in range(0, len(numbers), KEEPS_GIL)]


def steps(count: int, step: int) -> Ints:
    return np.array(range(0, count * step, step))  # `arange` releases the GIL


def _joined(parts: list[Ints]) -> Ints:
    if len(parts) == 1:
        return parts[0]
    return np.frombuffer(bytearray().join(part.data for part in parts), np.int64)
