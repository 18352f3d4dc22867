"""Reading a runtime's address, for an adapter that takes its default from the engine's own."""

import ipaddress

from akv.ticket import Endpoint


def host_of(address: str) -> str:
    """Return the host of `tcp://host:port`, with no brackets, or raise `AddressError`."""
    return Endpoint.parse(address).bare_host


def on_loopback(address: str) -> bool:
    """Whether only its own network namespace can reach `tcp://host:port`."""
    host = host_of(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
