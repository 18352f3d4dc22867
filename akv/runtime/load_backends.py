"""Loading transports and stores by their entry points, and listing which carries what."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, NamedTuple

from akv.backends import STORE_ENTRY_POINTS, Store, StoreSpec
from akv.backends.locations import is_directory
from akv.prefix.tier import DIRECTIONS, Tier
from akv.settings import StoreSettings, problems_with_store

Routes = Mapping[tuple[str, str], tuple[str, ...]]
"""For each direction and kind of memory, the backends that carry it, in order."""

SLOT_MEMORY = "cpu"  # a store is only ever given slots, which are on the host

# This matches only a plain host, port and path. Anything odder may be part of a password.
_PLACE = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]*|\[[\w:.%]+\])(?::[0-9]+)?(?:/[^?#@]*)?)(?:\?[^@]*)?")


def factory_of(group: str, name: str, what: str) -> Any:
    try:
        return _entry_point(group, name, what).load()
    except ImportError as error:
        raise ValueError(f"the {name} {what} cannot be imported: {error}") from error


@cache
def _entry_point(group: str, name: str, what: str) -> EntryPoint:
    """Find an entry point. The result is cached, since this reads every package's metadata."""
    installed = entry_points(group=group)
    if name not in installed.names:
        raise ValueError(
            f"no {what} is named {name!r}: the installed ones are {sorted(installed.names)}"
        )
    return installed[name]


class StoreLocation(NamedTuple):
    scheme: str
    url: str
    name: str  # for messages, with no password


def locate(settings: StoreSettings) -> StoreLocation:
    """Work out a store's scheme, URL and name. Raises `ValueError` for an apparent mistake."""
    if is_directory(url := os.fsdecode(settings.url), settings.options):
        path = Path(os.path.expanduser(url)).absolute()
        return StoreLocation("file", path.as_uri(), str(path))
    scheme, _, rest = url.partition("://")
    shown = _PLACE.fullmatch(rest)
    return StoreLocation(scheme.lower(), url, f"{scheme}://{shown[1] if shown else '...'}")


def tier_of(given: object) -> Tier:
    """Build a store. Raises `ValueError` with the store's name, and never with its password."""
    settings = given if isinstance(given, StoreSettings) else StoreSettings(given)  # type: ignore[arg-type]
    if problems := problems_with_store(settings):
        raise ValueError("; ".join(problems))
    scheme, url, name = locate(settings)
    try:
        factory = factory_of(STORE_ENTRY_POINTS, scheme, "store")
        build = partial(factory, StoreSpec(url, float(settings.timeout), dict(settings.options)))
        store: Store = build()
    except (ValueError, ImportError) as error:
        raise ValueError(f"store {name!r}: {error}") from None
    if SLOT_MEMORY not in store.memory:
        raise ValueError(
            f"store {name!r} takes {list(store.memory)} memory, and slots are on the host"
        )
    return Tier(store, settings, name, build)


def routes_of(transport: str, memory: str, tiers: Sequence[Tier]) -> Routes:
    names = [tier.name for tier in tiers]
    for number, tier in enumerate(tiers):
        twins = [tiers[earlier] for earlier in range(number) if names[earlier] == tier.name]
        if twins and ("://" not in tier.name or any(t.settings == tier.settings for t in twins)):
            raise ValueError(f"the store {tier.name!r} is listed twice")
        tier.name += f" ({number + 1})" * bool(twins)  # the two differ in a part that names omit
    peers = {(direction, memory): (transport,) for direction in ("send", "receive")}
    stores = {
        (direction, SLOT_MEMORY): tuple(t.name for t in tiers if getattr(t.settings, direction))
        for direction in DIRECTIONS
    }
    return peers | {route: names for route, names in stores.items() if names}
