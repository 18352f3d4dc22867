"""Checking a runtime's whole configuration, before anything is acquired."""

import copy
import ipaddress
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from akv.backends import TRANSPORT_ENTRY_POINTS, Transport, TransportSpec
from akv.cache.cache import Cache
from akv.cache.device import DEVICE_TYPES, HOST
from akv.cache.internals import CacheInternals
from akv.cache.scope import Scope
from akv.errors import AddressError, ConfigError
from akv.prefix.memory.tier import MemoryTier
from akv.prefix.slices import RankSlices, slices_of
from akv.prefix.tier import BaseTier, Tier
from akv.runtime.control.keys import Keys
from akv.runtime.load_backends import check_peer_tiers, factory_of, routes_of, tier_of
from akv.runtime.peers.paths import reaches_pages
from akv.settings import Settings, problems_with
from akv.ticket import Endpoint, parse_host
from akv.trust import LOOPBACK, PeerList, TrustedPeers


class Configuration:
    """The arguments of a `Runtime`, checked. One error names every problem."""

    def __init__(
        self,
        cache: Cache,
        scope: Scope,
        *,
        listen: str,
        advertise: str | None,
        key: str | os.PathLike[str] | None,
        peers: PeerList | None,
        operators: Sequence[str],
        insecure: bool,
        settings: Settings,
        transport: str,
        options: Mapping[str, str],
        stores: Sequence[object],
    ) -> None:
        self.scope, self.settings = scope, settings
        if isinstance(cache, Cache):
            self.cache = cache.internals
        self.transport_name = transport
        self.incarnation = secrets.token_hex(8)
        self.listen = Endpoint("127.0.0.1", 0)
        self.advertise: str | None = None
        self.trusted, self.keys = TrustedPeers(), None
        self.data_port, memory = 0, "cpu"
        self._problems = [
            ConfigError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}")
            for name, value, kind in (
                ("cache", cache, Cache),
                ("scope", scope, Scope),
                ("settings", settings, Settings),
                ("advertise", advertise or "", str),
                ("insecure", insecure, bool),
                ("transport", transport, str),
                ("transport_options", options, Mapping),
            )
            if not isinstance(value, kind)
        ]
        if isinstance(settings, Settings):
            self._problems += map(ConfigError, problems_with(settings))
        with self._collecting():
            self.listen, self.advertise = _addresses(listen, advertise)
        with self._collecting():
            self.trusted = TrustedPeers(LOOPBACK if peers is None else peers)
        with self._collecting():
            if not isinstance(operators, list | tuple) or (operators and key is None):
                raise ConfigError("operators= is a list of public keys, and needs a key= too")
            self.keys = None if key is None else Keys(key, self.trusted, operators)
        with self._collecting():
            check_exposure(self.listen, self.trusted, keyed=key is not None, insecure=insecure)
        with self._collecting():
            if all(map(isinstance, (cache, transport, options), (Cache, str, Mapping))):
                self.transport = self._build_transport(options, self.incarnation, self.cache.device)
                memory = self.transport.memory
                self._check_slots()
        self.tiers: list[BaseTier] = []
        self.slices: list[RankSlices] = []
        for store in stores if isinstance(stores, list | tuple) else [stores]:
            with self._collecting():
                self.tiers.append(tier_of(store))
        with self._collecting():
            if isinstance(cache, Cache):
                self.routes = routes_of(transport, memory, self.tiers)
                shared = any(isinstance(tier, Tier) for tier in self.tiers)
                self.slices = slices_of(self.cache) if shared else []
        with self._collecting():
            check_peer_tiers(self.tiers, self.trusted)
        for tier in self.tiers if not self._problems else ():
            if isinstance(tier, MemoryTier):
                with self._collecting():
                    tier.plan(self.cache)
                    name = secrets.token_hex(8)
                    self._for_memory = name, self._build_transport(options, name, HOST)
        if self._problems:
            of_address = any(type(problem) is AddressError for problem in self._problems)
            raise (AddressError if of_address else ConfigError)("; ".join(map(str, self._problems)))

    def for_memory(self, cache: CacheInternals) -> "Configuration":
        """Return the configuration of the sender that serves the memory tier."""
        config = copy.copy(self)
        config.cache, (config.incarnation, config.transport) = cache, self._for_memory
        return config

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._problems.append(error if type(error) is AddressError else ConfigError(str(error)))

    def _check_slots(self) -> None:
        unstaged = isinstance(self.settings, Settings) and self.settings.staging_bytes == 0
        if unstaged and not reaches_pages(self.transport, self.cache):
            raise ConfigError(
                f"the {self.transport_name} transport reaches this cache on {self.cache.device} "
                "only through slots: it needs staging_bytes above 0"
            )

    def _build_transport(
        self, given: Mapping[str, str], incarnation: str, device: torch.device
    ) -> Transport:
        options, name, host = dict(given), self.transport_name, self.listen.host
        if device.type not in DEVICE_TYPES:
            raise ValueError(f"the cache is on {device}, and akv carries only {DEVICE_TYPES}")
        factory = factory_of(TRANSPORT_ENTRY_POINTS, name, "transport")
        port = options.pop("port", "0")
        if not (isinstance(port, str) and re.fullmatch("[0-9]{1,5}", port) and int(port) < 2**16):
            raise ValueError(
                f'a transport\'s port is a string from "0" to "65535": got port={port!r}'
            )
        self.data_port = int(port)
        transport: Transport = factory(
            TransportSpec(
                incarnation,
                device.type,
                device.index or 0,
                host.strip("[]"),
                _is_loopback(host),
                options,
                self.advertise and self.advertise.strip("[]"),
            )
        )
        return transport


def check_exposure(
    listen: Endpoint | None, trusted: TrustedPeers, *, keyed: bool, insecure: bool
) -> None:
    if keyed and insecure:
        raise ConfigError("key= and insecure=True contradict each other: pass one")
    if not keyed and any(key is not None for key in trusted.keys):
        raise ConfigError("peers= has public keys, so this runtime needs a key= of its own")
    remedy = "needs key= (see `akv keygen`), or insecure=True on a network that you trust"
    if not keyed and not insecure:
        if listen is not None and not _is_loopback(listen.host):
            raise ConfigError(f"listening on {listen.address} {remedy}")
        if not trusted.loopback:
            raise ConfigError(f"a peer beyond loopback {remedy}")


def check_reaches_own(ranks: Sequence[str], trusted: TrustedPeers, keys: Keys | None) -> None:
    """Raise unless an engine may ask its own ranks, which is how it looks into its memory tiers."""
    why = "a lookup asks each rank about its memory tier, so the engine must be its own peer"
    for address in ranks:
        if not trusted.trusts(Endpoint.parse(address)):
            raise ConfigError(f"{why}: add {address} to peers=")
    if keys is not None and not any(key.public in keys.accepted for key in keys.own):
        raise ConfigError(f"{why}: give its own public key for {ranks[0]} in peers=")


def _addresses(listen: str, advertise: str | None) -> tuple[Endpoint, str | None]:
    """Return where to listen, and the host to advertise as an address spells it."""
    endpoint = Endpoint.parse(listen)
    if endpoint != (plain := Endpoint(endpoint.host, endpoint.port)):
        what = "a path" if endpoint.memory else "an incarnation"
        raise AddressError(f"listen={listen!r} names {what}: pass {plain.address!r}")
    try:
        host = None if advertise is None else parse_host(str(advertise))
    except ValueError:
        raise AddressError(f"advertise={advertise!r} must be a host, with no port") from None
    if (host or endpoint.host) in ("0.0.0.0", "[::]"):
        raise AddressError(f"peers cannot dial {listen}: give this host's name as advertise=")
    if endpoint.host == "0.0.0.0" and ":" in (host or ""):  # one manifest suits either family
        endpoint = endpoint._replace(host="[::]")
    return endpoint, host


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
