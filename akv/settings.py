"""A runtime's limits and deadlines."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, inspect

from akv.backends.quantities import parse_duration, parse_size

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
MIN_SLOT_BYTES, MAX_SLOT_BYTES = 4 * KiB, 4 * GiB
MAX_SLOTS = 1 << 20

Isolation = Literal["off", "when_needed", "always"]
_Seconds = Annotated[float, Meta(le=sys.float_info.max)]
_Natural = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Limits and deadlines. Sizes are in bytes and times in seconds. None of them affects safety.

    A value may also be text, such as `"128Mi"` or `"500ms"`. The field then holds the number.

    Attributes:
        staging_bytes: The memory for staging slots, half for sends and half for receives. 0 turns
            staging off, and shared slots with it. The default is 128 MiB for a cache on the host,
            and 256 MiB for a cache on a GPU.
        slot_bytes: The size of a slot, and so of the largest chunk. The default is 16 MiB on the
            host and 32 MiB on a GPU, or less if a direction would have fewer than four slots.
        stage_below: A transfer of many ranges is staged if they average fewer bytes than this. By
            default each connection's path decides.
        spare_bytes: The memory for extra receive slots, so that some are left when stalled peers
            hold others. The default is 128 MiB.
        isolation: With "always", every receive is staged, so that its pages return at once however
            the writer fails. Otherwise that is so only where the writer cannot be revoked: "off"
            means the same as "when_needed".
        quarantine_bytes: The most memory that all writers together can leave held. Memory counts
            from when it is granted, and a receive whose pages do not fit is staged.
        peer_quarantine_bytes: The same limit for one writer, which gets no grants beyond it.
        max_sends: The most sends that may be open. One more fails at once.
        max_receives: The most receives that may be open. One more fails at once.
        max_peer_claims: The most open claims on one peer, and the most from one peer. One more
            fails at once.
        max_unmatched: The most claims, from all peers, whose send has not started yet. One more
            fails at once.
        max_peers: The most peers in each direction. One more is refused at once.
        remembered_tickets: How many ended sends are remembered, so that a late claim fails at once
            rather than at its timeout.
        peer_timeout: How long a peer may be silent before its requests fail.
        fence_timeout: How long a failed request's writes get to finish, before their connection is
            revoked.
        rotation_timeout: When a connection is revoked, how long the other writes that share its
            NIXL agent get to finish their chunks. Writes that do not finish are cut off too, and
            granted again. The next rotation then waits twice as long, up to eight times this.
        drain_timeout: How long leaving `async with` lets open transfers finish.
        checksum: Have every receive compare its pages with the sender's, to qualify a fabric.
    """

    staging_bytes: _Natural | None = None
    slot_bytes: Annotated[int, Meta(ge=MIN_SLOT_BYTES)] | None = None
    stage_below: _Natural | None = None
    spare_bytes: _Natural | None = None
    isolation: Isolation = "when_needed"
    quarantine_bytes: _Positive = 16 * GiB
    peer_quarantine_bytes: _Positive = 4 * GiB
    max_sends: _Positive = 16384
    max_receives: _Positive = 16384
    max_peer_claims: _Positive = 8192
    max_unmatched: _Positive = 65536
    max_peers: _Positive = 1024
    remembered_tickets: _Positive = 4096
    peer_timeout: Annotated[_Seconds, Meta(ge=0.1)] = 30.0
    fence_timeout: Annotated[_Seconds, Meta(ge=0.01)] = 1.0
    rotation_timeout: Annotated[_Seconds, Meta(ge=0.01)] = 2.0
    drain_timeout: Annotated[_Seconds, Meta(ge=0)] = 10.0
    checksum: bool = False

    def __post_init__(self) -> None:
        _convert_fields(self)


@dataclass(frozen=True)
class StoreSettings:
    """One store, with limits of its own. Where the defaults will do, give its URL alone.

    Attributes:
        url: A directory, or a URL such as `redis://host:6379` or `s3://bucket/prefix`.
        fetch: Whether lookups and fetches use it.
        publish: Whether anything in it is ever written, refreshed or removed.
        timeout: Seconds after which a call to it is a miss.
        staging_bytes: The memory for its slots, which fetches and publishes share. Each direction
            has at least one slot.
        lease_bytes: The most bytes of pages that publishes may have leased for this store. A
            publish that would exceed this skips the store.
        options: Options for the store's backend.
    """

    url: str | os.PathLike[str] = field(repr=False)  # it may hold a password, and so may options
    _: KW_ONLY
    fetch: bool = True
    publish: bool = True
    timeout: Annotated[_Seconds, Meta(ge=0.001)] = 5.0
    staging_bytes: _Positive = 32 * MiB
    lease_bytes: _Positive = 16 * GiB
    options: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        _convert_fields(self)


def problems_with(settings: Settings) -> list[str]:
    """Describe everything that is wrong with `settings`."""
    return list(_misfits(settings)) or list(_conflicts(settings))


def problems_with_store(settings: StoreSettings) -> list[str]:
    problems = [f"a store's {misfit}" for misfit in _misfits(settings)]
    if not settings.fetch and not settings.publish:
        problems.append("a store with neither fetch nor publish is of no use: leave it out")
    return problems


def converted(name: str, kind: Any, value: object) -> Any:
    """Return a setting's value as `kind`, or raise a `ValueError` that says what is wrong.

    The message leaves out the setting's name, which the caller puts before it.
    """
    if name == "url":  # msgspec has no union of strings and paths
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise ValueError("must be a directory or a URL that is not empty")
        return value
    if isinstance(value, str) and name.endswith(("_bytes", "_below", "timeout")):
        value = parse_duration(value) if name.endswith("timeout") else parse_size(value)
    if name.endswith("options") and isinstance(value, Mapping):
        return {str(key): _as_text(key, each) for key, each in value.items()}
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        wanted = _in_words(inspect.type_info(kind))
        problem = f"must be {wanted}, not {value!r:.80}" if wanted else f"is wrong: {error}"
        raise ValueError(problem) from None


def _as_text(key: str, value: object) -> str:
    """Convert a backend's option to a string. TOML and JSON also have numbers and booleans."""
    if not isinstance(value, str | int | float):
        raise ValueError(f"must give {key!r} one string, not a {type(value).__name__}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _in_words(kind: inspect.Type) -> str | None:
    """Describe a type for an error that shows the value. A type that may be secret gets `None`."""
    match kind:
        case inspect.UnionType(types=(first, _)):
            return _in_words(first)
        case inspect.IntType(ge=least) | inspect.FloatType(ge=least):
            noun = "an integer" if isinstance(kind, inspect.IntType) else "a number"
            return noun if least is None else f"{noun} of at least {least:g}"
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType(values=choices):
            return f"one of {choices}"
    return None


def _convert_fields(settings: Settings | StoreSettings) -> None:
    for each in fields(settings):
        with suppress(ValueError):  # the runtime reports it, together with every other problem
            value = converted(each.name, each.type, getattr(settings, each.name))
            object.__setattr__(settings, each.name, value)


def _misfits(settings: Settings | StoreSettings) -> Iterator[str]:
    for each in fields(settings):
        try:
            converted(each.name, each.type, getattr(settings, each.name))
        except ValueError as error:
            yield f"{each.name} {error}"


def _conflicts(settings: Settings) -> Iterator[str]:
    staging = settings.staging_bytes
    slot, working, spare = staging_of(settings, on_host=True)
    if staging and not working:
        yield (
            f"staging_bytes ({staging}) must be 0 or hold a slot for each "
            f"direction: raise it, or lower slot_bytes ({slot})"
        )
    if slot > MAX_SLOT_BYTES or working + spare > MAX_SLOTS:
        yield f"there may be at most {MAX_SLOTS} slots, and slot_bytes at most {MAX_SLOT_BYTES}"
    if staging == 0 and settings.isolation == "always":
        yield f"isolation={settings.isolation!r} needs staging, and staging_bytes is 0"
    for name in "quarantine_bytes", "peer_quarantine_bytes":
        if staging != 0 and (budget := getattr(settings, name)) < slot:
            yield f"{name} ({budget}) must hold a slot: raise it, or lower slot_bytes ({slot})"


class Staging(NamedTuple):
    """The size and number of a runtime's slots.

    Attributes:
        working: How many slots each direction has.
        spare: How many more slots there are for receiving.
    """

    slot_bytes: int
    working: int
    spare: int


def staging_of(settings: Settings, *, on_host: bool) -> Staging:
    """Work out a runtime's slots. The defaults depend on whether its cache is on the host."""
    slot = 16 * MiB if on_host else 32 * MiB
    total = 8 * slot
    if settings.slot_bytes is not None:
        slot = settings.slot_bytes
    else:
        budget = min(settings.quarantine_bytes, settings.peer_quarantine_bytes)
        fits = min(slot, (settings.staging_bytes or total) // 8, budget // 4)
        slot = max(fits - fits % MIN_SLOT_BYTES, MIN_SLOT_BYTES)
    total = max(total, 2 * slot) if settings.staging_bytes is None else settings.staging_bytes
    spare = 128 * MiB if settings.spare_bytes is None else settings.spare_bytes
    spares = min(spare, settings.quarantine_bytes) // slot if total else 0
    return Staging(slot, total // (2 * slot), spares)
