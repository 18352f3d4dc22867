"""Calling a runtime or another host's command over ZeroMQ, one question at a time."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager

import anyio
import zmq
import zmq.asyncio

from akv.errors import ConfigError, PeerLostError, UntrustedPeerError
from akv.protocol.wire import MAX_PACKET_BYTES
from akv.runtime.control.connection import ControlConnection
from akv.runtime.control.keyring import Keyring
from akv.runtime.control.keys import Keys
from akv.ticket import Endpoint
from akv.trust import TrustedPeers


class Caller:
    """A command's connection to a runtime, or to another host's command."""

    def __init__(self, zeromq: zmq.asyncio.Context, endpoint: Endpoint, keys: Keys | None) -> None:
        self._address, self._handshake_failures = endpoint.address, list[str]()
        self.reached: Endpoint | None = None  # the numeric address that has answered
        name, keyring = secrets.token_hex(8).encode(), None if keys is None else Keyring(keys)
        self._connection = ControlConnection(
            zeromq, endpoint, name, keyring, self._handshake_failures.append
        )

    async def ask(self, data: bytes, timeout: float) -> bytes:
        answers, refusal = list[bytes](), None

        def hear(frames: list[bytes], _: str) -> None:
            answers.append(frames[0])
            waiting.cancel()

        self._connection.send(data)
        with anyio.move_on_after(timeout) as waiting:
            refusal = await self._connection.serve(hear)
        if answers:
            self.reached = self._connection.reached
            return answers[0]
        if refusal or self._handshake_failures:
            raise UntrustedPeerError(
                f"{self._address} refuses the handshake. If it has a key, give --key one that it "
                "accepts, and name its own public key unless that is the same"
            )
        raise PeerLostError(f"nothing answered at {self._address} within {timeout:g} s")

    def close(self) -> None:
        self._connection.close()


@contextmanager
def calling(address: str, key: str | None, server_key: str | None = None) -> Iterator[Caller]:
    endpoint = endpoint_of(address)
    if server_key is not None and key is None:
        raise ConfigError("--runtime-key needs a --key of your own")
    registry = TrustedPeers({"*": server_key} if server_key else ["*"])
    keys = None if key is None else Keys(key, registry, place="--runtime-key")
    with context() as zeromq, closing(Caller(zeromq, endpoint, keys)) as caller:
        yield caller


@contextmanager
def context(linger_ms: int = 0) -> Iterator[zmq.asyncio.Context]:
    zeromq = zmq.asyncio.Context()
    zeromq.setsockopt(zmq.MAXMSGSIZE, MAX_PACKET_BYTES)
    zeromq.setsockopt(zmq.LINGER, linger_ms)
    try:
        yield zeromq
    finally:
        zeromq.destroy(linger=0)


def endpoint_of(address: str) -> Endpoint:
    """Parse an address from the command line, where `tcp://` may be left out."""
    return Endpoint.parse(address if "://" in address else f"tcp://{address}")
