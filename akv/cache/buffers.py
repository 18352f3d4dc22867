"""`Buffers`, with which an engine describes its tensors."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from akv.cache.layout import MAX_AXES, MAX_NAME, MAX_PERIOD
from akv.cache.reservation import Reservation
from akv.cache.views import ROLES, View
from akv.errors import LayoutError
from akv.ticket import is_count

_Memory = torch.Tensor | Reservation
_Layer = _Memory | Sequence[_Memory]
Layers = _Memory | Sequence[_Layer] | Mapping[int, _Layer]
Shards = Mapping[str, tuple[int, int]]

_UNSHARDED = ("layer", "kv", "page", "subpage")


class BuffersInternals(NamedTuple):
    """What the rest of akv uses of a `Buffers`. It is not part of the public API."""

    views: list[View]  # one for each layer and role


class Buffers:
    """A description of tensors that have the same axes, usually one for each layer.

    Nothing is copied, and addresses come from the tensors' strides. The tensors are split into
    buffers, each of which is identified on all ranks of both sides by its layer number and its
    role. A drafter's layer numbers continue those of its target model.

    Args:
        layers: A tensor for each layer, a (key, value) pair for each layer, or one tensor with a
            `layer` axis. A mapping gives each its layer number.
        axes: The tensors' axes in order, such as `"kv page token head dim"`. `page` is required,
            `token` is the position in a page, and `kv` separates keys from values. Other names are
            free, and peers must agree on them. Without `token`, a page moves whole. Where kernels
            split a page, `subpage` counts the parts and `token` is the position in one.
        first_layer: The model's number for the first of these layers.
        role: What the tensors hold, such as "scale" or "conv". For keys and values it follows their
            own role, as in "key scale". Other tensors have the role "latent" by default.
        shards: For each axis of which this rank has a part, its first index and the model's total.
            `{"head": (rank * heads // ranks, heads)}` covers split and replicated heads alike.
            Ranks that all have the whole of a buffer must say so, with `{}`. For context
            parallelism, `{"token": (rank * interleave, ranks * interleave)}` says that the ranks
            take a request's tokens in turn, each packing its own along its token axis.
        interleave: How many consecutive tokens a rank has at each turn. It must divide the number
            that the rank has in a page, and that number is the default.
        tokens_per_row: How many tokens one index of the token axis stands for, as in a compressed
            cache. Such a row moves whole, and peers must agree on the count.
        format: A tag for an encoding that dtype and axes do not show. Only equal tags match.
        optional: These buffers move only if the other engine has the same layers and roles, and
            are otherwise left as they are. It is for a drafter, whose name then belongs in `role`.

    Raises:
        LayoutError: The tensors do not fit the description.
    """

    def __init__(
        self,
        layers: Layers,
        axes: str,
        *,
        first_layer: int = 0,
        role: str = "",
        shards: Shards | None = None,
        interleave: int | None = None,
        tokens_per_row: int = 1,
        format: str = "",  # noqa: A002 - it is the word for it
        optional: bool = False,
    ) -> None:
        self._axes = _names(axes)
        for name, text in ("role", role), ("format", format):
            if not isinstance(text, str) or len(text) > MAX_NAME // 2:
                raise LayoutError(f"{name} must be a short string, not {reprlib.repr(text)}")
        self._role, self._shards = role, _shards(shards, self._axes)
        if "token" not in self._axes and (tokens_per_row != 1 or "subpage" in self._axes):
            raise LayoutError("tokens_per_row and a 'subpage' axis need a 'token' axis")
        if interleave is not None and "token" not in (self._shards or {}):
            raise LayoutError("interleave means nothing without shards={'token': (first, total)}")
        self._view = partial(
            View,
            axes=self._axes,
            shards=self._shards,
            format=format,
            interleave=None if interleave is None else _positive("interleave", interleave),
            tokens_per_row=_positive("tokens_per_row", tokens_per_row),
            optional=bool(optional),
        )
        views: list[View] = []
        if isinstance(layers, Mapping):
            for layer, entry in layers.items():
                views += self._split(_layer_number("a layer's number", layer), entry)
        else:
            layer = _layer_number("first_layer", first_layer)
            several = isinstance(layers, Iterable) and not torch.is_tensor(layers)
            entries: Any = layers if several else [layers]
            for entry in entries:
                views += self._split(layer, entry)
                layer = views[-1].layer + 1
        if not views:
            raise LayoutError("a cache needs at least one tensor")
        self.internals = BuffersInternals(views)

    def _split(self, layer: int, entry: Any) -> Iterator[View]:
        """Yield a view for each buffer in one entry of `layers`."""
        if isinstance(entry, Sequence) and len(entry) == 2 and "kv" not in self._axes:
            roles = zip((f"{half} {self._role}".strip() for half in ROLES), entry, strict=True)
        else:
            alone = self._role or ("" if "kv" in self._axes else "latent")
            roles = zip([alone], [entry], strict=True)
        for role, memory in roles:
            reservation = memory if isinstance(memory, Reservation) else None
            tensor = memory if reservation is None else reservation.internals.whole
            self._check(layer, tensor, reserved=reservation is not None)
            view = self._view(layer, role, tensor, reservation=reservation)
            if "token" in (self._shards or {}):
                _check_token_shard(view)
            yield from view.unbind()

    def _check(self, layer: int, tensor: object, *, reserved: bool) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise LayoutError(
                f"layer {layer} is a {type(tensor).__name__}: expected a tensor, "
                "or a (key, value) pair of tensors without a 'kv' axis"
            )
        shape, axes = tuple(tensor.shape), self._axes
        if len(shape) != len(axes):
            raise LayoutError(
                f"layer {layer} has shape {shape}, which does not fit the axes {axes}"
            )
        if tensor.layout != torch.strided or tensor.is_meta or 0 in shape:
            raise LayoutError(f"layer {layer} is empty, sparse or a meta tensor: it has no pages")
        sizes = dict(zip(axes, shape, strict=True))
        if sizes.get("kv", 2) != 2:
            raise LayoutError(f"the kv axis of layer {layer} must have size 2: {shape}, {axes}")
        if reserved and axes[0] != "page":
            raise LayoutError(f"the first axis of a reservation must be 'page', not {axes[0]!r}")
        for name, (first, total) in (self._shards or {}).items():
            if name != "token" and first + sizes[name] > total:
                raise LayoutError(
                    f"layer {layer} has {sizes[name]} of the {name} axis from index {first}, "
                    f"and shards= says that there are only {total}"
                )


def _check_token_shard(view: View) -> None:
    first, run, total = view.token_shard
    if view.own_tokens % run:
        raise LayoutError(
            f"interleave is {run}, which does not divide the {view.own_tokens} tokens that "
            f"layer {view.layer} has in a page"
        )
    said = f"layer {view.layer} has {run} tokens from token {first} of every {total}"
    if first + run > total:
        raise LayoutError(f"{said}, which is too many: see shards= and interleave=")
    if any(tokens % view.tokens_per_row for tokens in view.token_shard):
        raise LayoutError(f"{said}, which cuts its rows of {view.tokens_per_row} tokens")
    if total > MAX_PERIOD:
        raise LayoutError(f"{said}, and that total may be at most {MAX_PERIOD}")


def _names(axes: str) -> tuple[str, ...]:
    if not isinstance(axes, str):
        raise LayoutError(f"axes must be a string such as 'kv page token head dim', not {axes!r}")
    names = tuple(axes.split())
    if len(set(names)) < len(names) or "page" not in names:
        raise LayoutError(f"axes {axes!r} must name 'page', and no axis twice")
    if len(names) > MAX_AXES or max(map(len, names)) > MAX_NAME:
        raise LayoutError(f"there may be at most {MAX_AXES} axes, of {MAX_NAME} characters each")
    return names


def _shards(shards: Shards | None, axes: tuple[str, ...]) -> Shards | None:
    if shards is None:
        return None
    if not isinstance(shards, Mapping):
        raise LayoutError(f"shards must be a mapping such as {{'head': (4, 8)}}, not {shards!r}")
    for name, shard in shards.items():
        if name not in axes or name in _UNSHARDED:
            free = [axis for axis in axes if axis not in _UNSHARDED]
            raise LayoutError(f"{name!r} cannot be sharded: of these axes, only {free} can")
        if not isinstance(shard, Sequence) or len(shard) != 2 or not all(map(is_count, shard)):
            raise LayoutError(f"the shard of {name!r} must be (first, total), not {shard!r}")
    return {name: (int(first), int(total)) for name, (first, total) in shards.items()}


def _positive(name: str, count: int) -> int:
    if not is_count(count) or count < 1:
        raise LayoutError(f"{name} must be an integer of at least 1, not {count!r}")
    return int(count)


def _layer_number(what: str, number: object) -> int:
    if not is_count(number):
        raise LayoutError(f"{what} must be an integer of at least 0, not {number!r}")
    return int(number)  # type: ignore[call-overload, no-any-return]
