"""The registry of trusted peers: which addresses a runtime may talk to, and under which keys."""

import ipaddress
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from akv.errors import AddressError, ConfigError
from akv.ticket import Endpoint

PublicKeys = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A public key or the path of a file of keys, or a list of those."""
PeerList = Iterable[str] | Mapping[str, PublicKeys]

LOOPBACK = ("127.0.0.0/8", "::1", "localhost")
_NAME = re.compile(r"\*|(\*\.)?[a-z0-9][a-z0-9._-]*")
_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class _Rule(NamedTuple):
    """One entry of `peers=`: a network or a pattern of host names, and perhaps a port.

    Names match as they are written and are never resolved, so that DNS cannot widen a rule.
    """

    hosts: _Network | str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "_Rule":
        host, port = str(text).strip().lower(), None
        if host.startswith(("akv-public-", "akv-secret-")):
            raise AddressError("peers= lists a key as a host: pass {host: public_key}")
        try:
            if "://" in host:
                host, port, *_ = Endpoint.parse(host)
            if _NAME.fullmatch(host) and not re.fullmatch(r"[0-9.]+", host):
                return cls(host, port)
            return cls(_network_of(host), port)
        except ValueError:
            raise AddressError(
                f"malformed peer {reprlib.repr(text)}: expected a host, a network such as "
                "10.0.0.0/24, *.domain, * or tcp://host:port"
            ) from None

    @property
    def loopback(self) -> bool:
        return self.hosts == "localhost" if isinstance(self.hosts, str) else self.hosts.is_loopback

    def covers(self, endpoint: Endpoint) -> bool:
        host = endpoint.host.lower()
        if self.port not in (None, endpoint.port):
            return False
        if isinstance(self.hosts, str):
            wild = self.hosts.startswith("*")
            return host.endswith(self.hosts[1:]) if wild else host == self.hosts
        try:
            return ipaddress.ip_address(endpoint.bare_host) in self.hosts
        except ValueError:
            return False


def _network_of(text: str) -> _Network:
    """Parse a network. IPv4-mapped addresses count as IPv4 here, as they do in an endpoint."""
    network = ipaddress.ip_network(re.sub(r"^\[(.*)\]", r"\1", text), strict=False)
    if network.version == 6 and (mapped := network.network_address.ipv4_mapped):
        return ipaddress.IPv4Network((mapped, network.prefixlen - 96))
    return network


class TrustedPeers:
    """The peers that a runtime may talk to.

    Every address that arrives in a ticket or a greeting is looked up here before it is dialled.

    Args:
        peers: Hosts, networks and addresses, alone or each with its public keys. The first entry
            that covers an address decides.
    """

    def __init__(self, peers: PeerList = LOOPBACK) -> None:
        if isinstance(peers, str | bytes) or not isinstance(peers, Iterable):
            raise ConfigError(f"peers must be a list or a mapping, not a {type(peers).__name__}")
        keyed = peers if isinstance(peers, Mapping) else dict.fromkeys(map(str, peers))
        self._rules = [(_Rule.parse(text), key) for text, key in keyed.items()]
        if empty := [text for text, key in keyed.items() if key in ("", [], ())]:
            raise ConfigError(f"peers= gives no public key for {reprlib.repr(empty[0])}")

    @property
    def keys(self) -> list[PublicKeys | None]:
        """The public keys of each entry. `None` stands for this runtime's own key."""
        return [key for _, key in self._rules]

    @property
    def loopback(self) -> bool:
        return all(rule.loopback for rule, _ in self._rules)

    def trusts(self, endpoint: Endpoint) -> bool:
        return any(rule.covers(endpoint) for rule, _ in self._rules)

    def entry_of(self, endpoint: Endpoint) -> int:
        """Return the index in `keys` of the entry that decides on a trusted endpoint."""
        return next(index for index, (rule, _) in enumerate(self._rules) if rule.covers(endpoint))
