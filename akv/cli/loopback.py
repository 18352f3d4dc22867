"""What the commands must allow for when their workers listen on loopback."""

from collections.abc import Mapping


def environment(env: Mapping[str, str]) -> dict[str, str]:
    """Leave out a cluster's usual `UCX_NET_DEVICES`, which a runtime on loopback would refuse."""
    return {name: value for name, value in env.items() if name != "UCX_NET_DEVICES"}


def is_refusal(message: str) -> bool:
    """Whether an error says that the NIXL transport's settings need an address beyond loopback.

    The error has no type of its own, and may have come from a worker as text.
    """
    return "listens on loopback" in message
