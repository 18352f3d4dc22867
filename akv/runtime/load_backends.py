"""Loading transports and stores by their entry points, and listing which carries what."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from akv.backends import STORE_ENTRY_POINTS, Store, StoreSpec, parse_size
from akv.backends.locations import is_directory
from akv.errors import AddressError
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.peers.sources import PeerTier
from akv.prefix.tier import DIRECTIONS, BaseTier, Tier, route
from akv.settings import StoreSettings, problems_with_store
from akv.ticket import Endpoint
from akv.trust import TrustedPeers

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


def tier_of(given: object) -> BaseTier:
    """Build a store. Raises `ValueError` with the store's name, and never with its password."""
    settings = given if isinstance(given, StoreSettings) else StoreSettings(given)  # type: ignore[arg-type]
    if problems := problems_with_store(settings):
        raise ValueError("; ".join(problems))
    scheme, url, name = locate(settings)
    try:
        if scheme in _BUILT_IN:
            return _BUILT_IN[scheme](url, settings, name)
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


def _memory_tier(url: str, settings: StoreSettings, name: str) -> MemoryTier:
    place, _, query = url.partition("://")[2].partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True)) | dict(settings.options)
    if place.strip("/") or set(options) != {"max_bytes"}:
        raise ValueError("it takes only max_bytes, and needs that: write memory://?max_bytes=64GiB")
    if not settings.publish:
        raise ValueError("only a publish fills it, so it needs publish=True")
    try:
        if not (size := parse_size(options["max_bytes"])):
            raise ValueError("must be above 0: for no memory tier, leave it out of stores")
        return MemoryTier(settings, "memory://", size)
    except ValueError as error:
        raise ValueError(f"max_bytes {error}") from None


def _peer_tier(url: str, settings: StoreSettings, name: str) -> PeerTier:
    try:
        endpoint = Endpoint.parse(f"tcp://{url.partition('://')[2].removesuffix('/')}")
    except AddressError:
        endpoint = None
    if endpoint is None or not endpoint.port or endpoint.memory or settings.options:
        raise ValueError("write peer://host:port, with a worker's control port and no options")
    if not settings.fetch:
        raise ValueError("a peer is only fetched from, so it needs fetch=True")
    return PeerTier(settings, f"peer://{endpoint.host}:{endpoint.port}", endpoint.address)


_BUILT_IN: dict[str, Callable[[str, StoreSettings, str], BaseTier]] = {
    "memory": _memory_tier,
    "peer": _peer_tier,
}


def check_peer_tiers(tiers: Sequence[BaseTier], trusted: TrustedPeers) -> None:
    """Raise `ValueError` unless the tiers are in the order that a fetch takes, and are trusted."""
    order = [0 if isinstance(t, MemoryTier) else 1 if isinstance(t, PeerTier) else 2 for t in tiers]
    if order != sorted(order) or order.count(0) > 1:
        raise ValueError("stores lists one memory:// first, then each peer://, and then the rest")
    for tier in tiers:
        address = tier.address if isinstance(tier, PeerTier) else None
        if address and not trusted.trusts(Endpoint.parse(address)):
            raise ValueError(f"the store {tier.name!r} is not a trusted peer: add it to peers=")


def routes_of(transport: str, memory: str, tiers: Sequence[BaseTier]) -> Routes:
    names = [tier.name for tier in tiers]
    for number, tier in enumerate(tiers):
        twins = [tiers[earlier] for earlier in range(number) if names[earlier] == tier.name]
        if twins and ("://" not in tier.name or any(t.settings == tier.settings for t in twins)):
            raise ValueError(f"the store {tier.name!r} is listed twice")
        tier.name += f" ({number + 1})" * bool(twins)  # the two differ in a part that names omit
    peers = {(direction, memory): (transport,) for direction in ("send", "receive")}
    stores = {
        (direction, SLOT_MEMORY): tuple(tier.name for tier in route(tiers, direction))
        for direction in DIRECTIONS
    }
    return peers | {route: names for route, names in stores.items() if names}
