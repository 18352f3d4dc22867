"""Laying the parts of a model's cache out in pages, as akv's groups."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from akv.cache.buffers import Buffers
from akv.cache.group import Group
from akv.integrations.transformers.parts import LayerPart

_ALIGNMENT = 16  # of a page, so that it can be viewed as any dtype


class PartLocation(NamedTuple):
    """Where a part is kept: `tensor` is indexed by the group's page numbers, and then by row."""

    group: str
    tensor: torch.Tensor


class PageMemory:
    """The pages of a model and its drafter. A page holds all layers of its group, end to end.

    Attributes:
        groups: For an `akv.Cache`.
        slabs: The bytes of each of the model's groups, a row for each page.
        places: By part. The drafter's layer numbers must continue the model's.
    """

    def __init__(
        self,
        model: Sequence[LayerPart],
        drafter: Sequence[LayerPart],
        pages: int,
        page_tokens: int,
        states: int,
        device: torch.device,
    ) -> None:
        self.groups: dict[str, Group] = {}
        self.slabs: dict[str, torch.Tensor] = {}
        self.places: dict[LayerPart, PartLocation] = {}
        drafter_groups = {
            "drafter" if name == "full" else f"drafter {name}": parts
            for name, parts in _grouped(drafter).items()
        }
        for name, parts in _grouped(model).items():
            rows = -(-page_tokens // parts[0].tokens_per_row)
            count, rows = (states, 1) if parts[0].is_state else (pages, rows)
            width = max([rows * _bytes(parts), *map(_bytes, drafter_groups.values())])
            width += -width % _ALIGNMENT
            self.slabs[name] = torch.zeros((count, width), dtype=torch.uint8, device=device)
            self._carve(name, parts, rows, name)
            for drafter_group, theirs in drafter_groups.items():
                self._carve(drafter_group, theirs, width // _bytes(theirs), name)
            drafter_groups = {}  # the drafter's groups share the pages of the first group alone

    def _carve(self, name: str, parts: list[LayerPart], rows: int, owner: str) -> None:
        slab, offset, buffers = self.slabs[owner], 0, []
        for part in sorted(parts, key=lambda part: -part.dtype.itemsize):  # so all are aligned
            role, inner = part.kind, ["head", "dim"]
            if part.kind not in ("key", "value"):
                role, inner = f"{role} {part.slot}", [f"dim{n}" for n in range(len(part.shape))]
            if part.is_state:
                shape, size, axes = part.shape, part.nbytes, ["page", *inner]
            else:
                shape, size, axes = (
                    (rows, *part.shape),
                    rows * part.nbytes,
                    ["page", "token", *inner],
                )
            tensor = slab[:, offset : offset + size].view(part.dtype).view(-1, *shape)
            offset += size
            self.places[part] = PartLocation(name, tensor)
            buffers.append(
                Buffers(
                    {part.layer: tensor},
                    " ".join(axes),
                    role=role,
                    tokens_per_row=part.tokens_per_row,
                )
            )
        self.groups[name] = Group(
            *buffers,
            window=parts[0].window,
            state=parts[0].is_state,
            shares=None if owner == name else owner,
        )


def _grouped(parts: Sequence[LayerPart]) -> dict[str, list[LayerPart]]:
    """Full attention comes first, then compressed rows, then windows, then state."""
    groups: dict[str, list[LayerPart]] = {}
    for part in sorted(
        parts, key=lambda part: (part.is_state, part.window or 0, part.tokens_per_row)
    ):
        name = "state" if part.is_state else f"window {part.window}" if part.window else "full"
        if part.tokens_per_row > 1:
            name = f"compressed {part.tokens_per_row}"
        groups.setdefault(name, []).append(part)
    return groups


def _bytes(parts: Sequence[LayerPart]) -> int:
    return sum(part.nbytes for part in parts)
