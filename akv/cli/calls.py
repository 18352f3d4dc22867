"""Calling a runtime or a benchmark over ZeroMQ, as a command does: one question, one answer."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import zmq
import zmq.asyncio

from akv.errors import AddressError, ConfigError, PeerLostError, UntrustedPeerError
from akv.protocol.wire import MAX_PACKET_BYTES
from akv.registry import Registry
from akv.runtime import handshakes
from akv.runtime.keys import Keys, parse_public
from akv.ticket import Endpoint


class Caller:
    def __init__(self, socket: zmq.asyncio.Socket, address: str, keys: Keys | None) -> None:
        self._socket, self._address, self._keyed = socket, address, keys is not None
        self._monitor = handshakes.prepare(socket, address, keys)

    async def ask(self, data: bytes, timeout: float) -> bytes:
        suspicions: list[str] = []
        refusal = handshakes.refusal(
            self._monitor, lambda: None, suspicions.append, keyed=self._keyed
        )
        refused, answer = asyncio.create_task(refusal), asyncio.create_task(self._exchange(data))
        done, waiting = await asyncio.wait(
            [refused, answer], timeout=timeout, return_when="FIRST_COMPLETED"
        )
        for task in waiting:
            task.cancel()
        if answer in done:
            return answer.result()
        if refused in done or suspicions:
            raise UntrustedPeerError(
                f"{self._address} refuses the handshake. If it has a key, give --key one that it "
                "accepts, and name its own public key unless that is the same"
            )
        raise PeerLostError(f"nothing answered at {self._address} within {timeout:g} s")

    async def _exchange(self, data: bytes) -> bytes:
        await self._socket.send(data)  # waits for ever once the handshake has been refused
        return await self._socket.recv()


@contextmanager
def calling(address: str, key: str | None, server_key: str | None = None) -> Iterator[Caller]:
    endpoint = endpoint_of(address)
    if server_key is not None and key is None:
        raise ConfigError("--runtime-key needs a --key of your own")
    if server_key is not None:
        parse_public(server_key, "--runtime-key")
    keys = None if key is None else Keys(key, Registry({"*": server_key} if server_key else ["*"]))
    with context() as zeromq, zeromq.socket(zmq.DEALER) as socket:
        socket.ipv6 = endpoint.host.startswith("[")
        caller = Caller(socket, endpoint.address, keys)
        try:
            socket.connect(endpoint.address)
            yield caller
        except zmq.ZMQError as error:
            raise AddressError(f"cannot reach {endpoint.address}: {error}") from None
        finally:
            socket.disable_monitor()


@contextmanager
def context() -> Iterator[zmq.asyncio.Context]:
    zeromq = zmq.asyncio.Context()
    zeromq.setsockopt(zmq.MAXMSGSIZE, MAX_PACKET_BYTES)
    zeromq.setsockopt(zmq.LINGER, 0)
    try:
        yield zeromq
    finally:
        zeromq.destroy(linger=0)


def endpoint_of(address: str) -> Endpoint:
    """People leave the scheme out."""
    return Endpoint.parse(address if "://" in address else f"tcp://{address}")
