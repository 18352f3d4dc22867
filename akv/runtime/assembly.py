"""Checking a runtime's configuration, building its parts, and taking them apart again."""

import ctypes
import ipaddress
import secrets
from collections.abc import Mapping
from importlib.metadata import entry_points

import anyio
from anyio.abc import TaskGroup

from akv.backends import ENTRY_POINTS, Region, Transport, TransportSpec
from akv.cache.cache import Cache
from akv.cache.scope import Scope, digest_of, meaning_of
from akv.errors import AddressError, ConfigError, TransportError
from akv.protocol.core import Core
from akv.protocol.messages import Profile
from akv.runtime.channel import Channel
from akv.runtime.copying import DEVICE_TYPES, copier_for
from akv.runtime.driver import Driver
from akv.runtime.ledger import Ledger
from akv.runtime.log import log
from akv.settings import Settings, problems_with
from akv.ticket import Endpoint

_HOLDS: set["Assembly"] = set()
"""Keeps registered memory allocated, whatever the host drops. What is in doubt never leaves."""


class Assembly:
    """The order is: hold the memory, register, use, prove that access has ended, deregister."""

    def __init__(
        self,
        cache: Cache,
        scope: Scope,
        listen: str,
        advertise: str | None,
        settings: Settings,
        transport: str,
        options: Mapping[str, str],
    ) -> None:
        """Check everything, and acquire nothing."""
        self._cache, self._settings, self._transport_name = cache, settings, transport
        self._incarnation = secrets.token_hex(8)
        self._channel: Channel | None = None
        self._advertise = advertise
        problems = [
            ConfigError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}")
            for name, value, kind in (
                ("cache", cache, Cache),
                ("scope", scope, Scope),
                ("settings", settings, Settings),
                ("advertise", advertise or "", str),
                ("transport", transport, str),
                ("transport_options", options, Mapping),
            )
            if not isinstance(value, kind)
        ]
        if isinstance(settings, Settings):
            problems += map(ConfigError, problems_with(settings))
        loopback = True
        try:
            self._listen = _listening_address(listen, advertise)
            loopback = _is_loopback(self._listen.host)
        except AddressError as error:
            problems.append(error)
        try:
            if all(map(isinstance, (cache, transport, options), (Cache, str, Mapping))):
                self._transport = self._build_transport(loopback, dict(options))
        except ValueError as error:
            problems.append(ConfigError(str(error)))
        except ImportError as error:
            problems.append(ConfigError(f"the {transport} transport cannot be imported: {error}"))
        if problems:
            kind = AddressError if any(type(p) is AddressError for p in problems) else ConfigError
            raise kind("; ".join(map(str, problems)))
        self._meaning = meaning_of(scope, cache._layout)
        self.digest = digest_of(self._meaning)
        self.endpoint: Endpoint | None = None

    async def start(self, ledger: Ledger, tasks: TaskGroup) -> Driver:
        _HOLDS.add(self)
        self._channel = Channel()
        bound = await self._channel.bind(self._listen)
        self._copier = await anyio.to_thread.run_sync(copier_for, self._cache, self._settings)
        layout = self._cache._layout
        regions = [*(Region(*region) for region in layout.regions), *self._copier.regions]
        try:
            metadata = await self._transport.start(regions)
        except Exception as error:
            name = self._transport_name
            raise TransportError(f"the {name} transport did not start: {error}") from error
        self.endpoint = Endpoint(self._advertise or bound.host, bound.port, self._incarnation)
        profile = Profile(
            incarnation=self._incarnation,
            endpoint=str(self.endpoint),
            transport=self._transport_name,
            meaning=self._meaning,
            layout=layout,
            staging=self._copier.staging,
            peer_timeout=float(self._settings.peer_timeout),
        )
        log("info", "runtime_started", endpoint=profile.endpoint, digest=self.digest)
        core = Core(profile, self._settings, metadata)
        return Driver(core, ledger, self._channel, self._transport, self._copier, tasks)

    async def close(self, *, in_doubt: bool) -> None:
        try:
            if in_doubt:
                self._transport.abandon()
                # The interpreter clears `_HOLDS` as it shuts down, while a peer may still write.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            else:
                await self._transport.close()
                _HOLDS.discard(self)
        finally:
            if self._channel is not None:
                await self._channel.close()

    def _build_transport(self, loopback: bool, options: Mapping[str, str]) -> Transport:
        device = self._cache.device
        if device.type not in DEVICE_TYPES:
            raise ValueError(f"the cache is on {device}, and akv carries only {DEVICE_TYPES}")
        installed = entry_points(group=ENTRY_POINTS)
        if self._transport_name not in installed.names:
            raise ValueError(
                f"no transport is named {self._transport_name!r}: "
                f"the installed ones are {sorted(installed.names)}"
            )
        spec = TransportSpec(self._incarnation, device.type, device.index or 0, loopback, options)
        transport: Transport = installed[self._transport_name].load()(spec)
        return transport


def _listening_address(listen: str, advertise: str | None) -> Endpoint:
    endpoint = Endpoint.parse(listen)
    if endpoint.incarnation is not None:
        raise AddressError(f"listen={listen!r} names an incarnation: pass {endpoint.address!r}")
    if advertise is not None:
        try:
            Endpoint.parse(f"tcp://{advertise}:1")
        except AddressError:
            raise AddressError(f"advertise={advertise!r} must be a host, with no port") from None
    elif endpoint.host in ("0.0.0.0", "[::]"):
        raise AddressError(f"peers cannot dial {listen}: give this host's name as advertise=")
    return endpoint


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
