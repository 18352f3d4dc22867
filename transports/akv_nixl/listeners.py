"""An agent's TCP listeners, which UCX does not look after when descriptors or ports are short.

When `accept` fails, UCX closes the listener for good. It also leaves the listener's handler behind,
and then refuses to give that descriptor's number to any other agent in the process.
"""

import ctypes
import errno
import re
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import BinaryIO

from akv.backends.calls import brief
from akv.backends.shortages import spare_descriptors
from akv_nixl.network import rdma_cards
from akv_nixl.ucs import remove_handler

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_FOR_AN_AGENT, _FOR_A_CARD = 16, 8  # descriptors, with room to spare
_MOST_SKIPPED = 8
_ACCEPT_WITHIN = 1.0  # seconds
_ADDRESS_AT = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}  # in a socket address


class Listeners:
    """Finds the TCP listeners of one agent, and cleans up after any that UCX closes."""

    _opening = threading.Lock()  # held so that each new listener belongs to a known agent
    _failures = 0

    def __init__(self) -> None:
        self._names: dict[int, bytes] = {}  # socket addresses, by descriptor

    def open(self, start_ucx: Callable[[], tuple[bytes, Sequence[str]]]) -> None:
        """Call `start_ucx`, and find the listeners that it has opened.

        `start_ucx` returns the agent's metadata and IP addresses. When descriptors are short, UCX
        may leave devices out and say nothing. So this raises `OSError` unless some descriptors are
        free both before and after.
        """
        cards = len(rdma_cards())
        # If a listener closes before we find it, UCX refuses its descriptor's number from then on,
        # and we do not know that number. So after each failure, more descriptors are held here,
        # which moves the next agent to other numbers.
        with (
            self._opening,
            spare_descriptors(Listeners._failures % _MOST_SKIPPED),
            Path("/proc/self/status").open("rb", buffering=0) as status,
        ):
            earlier = _listening(_descriptors(status))
            with spare_descriptors(_FOR_AN_AGENT + _FOR_A_CARD * cards):
                pass
            try:
                metadata, addresses = start_ucx()
            except Exception:
                Listeners._failures += 1
                raise
            new = _listening(_descriptors(status)).items() - earlier.items()
            self._names = {  # other threads may have opened some meanwhile
                each: name for each, name in new if _is_among(name, addresses, metadata)
            }
            self._avoid_time_wait(_descriptors(status))
            with spare_descriptors(_FOR_A_CARD):
                pass
        self._await_accepts()

    def prune(self) -> int:
        """Remove UCX's handlers for listeners that have closed, and return how many are open.

        The agent must still exist, because a handler refers to it.
        """
        for descriptor, _ in self._names.items() - _listening(self._names).items():
            del self._names[descriptor]
            remove_handler(descriptor)
        return len(self._names)

    def _await_accepts(self) -> None:
        """Let UCX's thread accept the connection that a new agent makes to itself.

        If the agent were destroyed first, UCX would find that connection reset, and log a warning.
        """
        waiting, deadline = select.poll(), time.monotonic() + _ACCEPT_WITHIN
        for each in self._names:
            waiting.register(each, select.POLLIN)
        while any(events == select.POLLIN for _, events in waiting.poll(0)):
            if time.monotonic() > deadline:
                return
            time.sleep(0.0002)

    def _avoid_time_wait(self, descriptors: range) -> None:
        """Make connections reset when they close, so that none lingers in TIME_WAIT.

        UCX cannot bind a port again during the minute for which a closed connection lingers on it.
        New connections inherit the option from their listener. The agent's connection to itself
        exists already, so the option is set on it too.
        """
        peers = _ask(brief.getpeername, descriptors)
        own = [each for each, peer in peers.items() if peer in self._names.values()]
        for each in *self._names, *own:
            option = socket.SOL_SOCKET, socket.SO_LINGER
            brief.setsockopt(each, *option, _RESET_ON_CLOSE, len(_RESET_ON_CLOSE))


def require_free_port(addresses: Sequence[str], port_range: str) -> None:
    """Raise `OSError` unless each address has a free port. UCX would spin until one was free."""
    first, _, last = port_range.partition("-")
    ports = range(int(first), int(last or first) + 1)
    for address in addresses:
        if not any(_is_free(address, port) for port in ports):
            raise OSError(
                errno.EADDRINUSE,
                f"no port is free on {address}"
                + f" in UCX's TCP_PORT_RANGE, {port_range}" * any(ports),
            )


def _is_free(address: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
        try:
            trial.bind((address, port))
        except OSError as error:
            return error.errno != errno.EADDRINUSE  # UCX reports any other by itself
    return True


def _is_among(name: bytes, addresses: Sequence[str], metadata: bytes) -> bool:
    """Whether a socket address is one of these IP addresses, with a port that the metadata has."""
    [family] = struct.unpack_from("H", name)
    return (
        family in _ADDRESS_AT
        and ip_address(name[_ADDRESS_AT[family]]) in map(ip_address, addresses)
        and name[2:4] in metadata
    )


def _descriptors(status: BinaryIO) -> range:
    """Return a range that covers all open descriptors. Listing them would release the GIL often."""
    status.seek(0)
    [size] = re.findall(rb"^FDSize:\s*(\d+)", status.read(), re.MULTILINE)
    return range(int(size))


def _listening(descriptors: Iterable[int]) -> dict[int, bytes]:
    """Return the socket addresses of those that are listeners."""
    flags = _ask(brief.getsockopt, descriptors, socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    return _ask(brief.getsockname, [each for each, flag in flags.items() if any(flag)])


def _ask(call: Callable[..., int], descriptors: Iterable[int], *question: int) -> dict[int, bytes]:
    """Make a query such as `getsockname` on each descriptor, and return the answers of sockets.

    Most of the descriptors belong to the host application, so nothing here changes them.
    """
    answer, size, answers = ctypes.create_string_buffer(128), ctypes.c_uint32(), {}
    arguments = *question, answer, ctypes.byref(size)
    for each in descriptors:
        size.value = 128
        if not call(each, *arguments):
            answers[each] = answer.raw[: size.value]
    return answers
