"""What a cache's bytes mean, and how two meanings differ."""

import copy
import hashlib
import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import msgspec

from akv.cache.layout import Layout
from akv.errors import ConfigError

Meaning = dict[str, str]
"""Canonical JSON for each field that changes what the bytes mean."""

_SHOWN = 200


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Everything that changes what a cache's bytes mean, and that its tensors do not show.

    Peers exchange pages only if their scopes, dtypes, head geometry and windows are equal.
    Placement, parallelism, page size and axis order are no part of the meaning. The optional fields
    take any JSON-like value, in which `10000.0` equals `10000`.

    Attributes:
        model: The checkpoint's name.
        revision: Its exact version, such as a commit hash.
        quantization: How weights and the cache are quantised, with the cache's scales.
        rope: RoPE settings that override the checkpoint's.
        attention: Sparsity, and whatever else of attention its groups do not state.
        lora: An adapter that applies to every request. Put a request's own in `Ticket.content`.
        speculation: The speculative mode and its drafter. To let one side run without the
            drafter, leave this out, and name the drafter in the `role` of optional `Buffers`.
        extra: Anything else that peers must agree on.

    Raises:
        ConfigError: `model` or `revision` is not a string with text in it, or a value is not data.
    """

    model: str
    revision: str
    quantization: Any = None
    rope: Any = None
    attention: Any = None
    lora: Any = None
    speculation: Any = None
    extra: Any = None

    def __post_init__(self) -> None:
        for name in "model", "revision":
            text = getattr(self, name)
            if not isinstance(text, str) or not text:
                raise ConfigError(f"a scope's {name} must be a string with text, not {text!r}")
        for name in _encode(self):  # copied, since the caller may go on changing its values
            object.__setattr__(self, name, copy.deepcopy(getattr(self, name)))


def geometry_of(layout: Layout) -> set[str]:
    """Describe each kind of buffer, whichever layers and shards of it this rank has."""
    return {
        f"{buffer.role} {group.meaning(buffer)}"
        for group in layout.groups
        for buffer in group.buffers
    }


def meaning_of(scope: Scope, geometry: Iterable[str]) -> Meaning:
    """Combine a scope with the `geometry_of` all an engine's ranks.

    The result does not say which layer has which geometry. The planner compares that.
    """
    return _encode(scope) | {"geometry": _canonical("geometry", ", ".join(sorted(set(geometry))))}


def digest_of(meaning: Meaning) -> str:
    return hashlib.sha256(msgspec.json.encode(meaning, order="sorted")).hexdigest()


def differences(source: Mapping[str, str], destination: Mapping[str, str]) -> list[str]:
    """Describe each field that differs, in words that are right in either side's error."""
    return [
        f"{name} differs: the sender has {_shown(source.get(name))} "
        f"and the receiver {_shown(destination.get(name))}"
        for name in sorted(source.keys() | destination.keys())
        if source.get(name) != destination.get(name)
    ]


def _encode(scope: Scope) -> Meaning:
    values = {field.name: getattr(scope, field.name) for field in fields(scope)}
    return {name: _canonical(name, value) for name, value in values.items() if value is not None}


def _canonical(name: str, value: object) -> str:
    try:
        return msgspec.json.encode(_by_value(msgspec.to_builtins(value, order="sorted"))).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"a scope's {name} must be JSON-like data, not {reprlib.repr(value)}: {error}"
        ) from None


def _by_value(data: Any) -> Any:
    """Give each number one spelling. Infinities and NaN become text, or JSON would write `null`."""
    match data:
        case float() if not math.isfinite(data):
            return repr(data)
        case float() if data.is_integer():
            return int(data)
        case list() | tuple():
            return list(map(_by_value, data))
        case dict():
            return {key: _by_value(each) for key, each in data.items()}
    return data


def _shown(value: str | None) -> str:
    if value is None:
        return "none"
    return value if len(value) <= _SHOWN else f"{value[:_SHOWN]}..."
