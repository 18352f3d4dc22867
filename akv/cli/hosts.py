"""A command between two hosts: one listens and serves a run, and the other calls it."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, NamedTuple

import anyio
import msgspec

from akv.backends import resolve
from akv.cli import calls
from akv.cli.children import ChildError
from akv.cli.terminal import progress
from akv.errors import AddressError, AkvError, ConfigError, PeerLostError, UntrustedPeerError
from akv.runtime.control.keyring import Keyring
from akv.runtime.control.keys import Keys
from akv.runtime.control.listener import ControlListener
from akv.runtime.listen_and_dial import listen_on
from akv.ticket import Endpoint, parse_host
from akv.trust import TrustedPeers

_LEAST_SILENCE = 20.0
_NOT_YET, _NOT_YET_AFTER = b"[]", 1.0


class Rendezvous(NamedTuple):
    """The address at which one host listens, and how the two hosts trust each other."""

    address: str
    key: str | None
    insecure: bool

    def endpoint(self) -> Endpoint:
        """Raises `ConfigError` if the address is malformed, or needs a key that is missing."""
        endpoint = calls.endpoint_of(self.address)
        if self.key is None and not self.insecure and not TrustedPeers([endpoint.host]).loopback:
            raise ConfigError(
                "beyond loopback, give both sides the same --key (see `akv keygen`), or --insecure"
            )
        return endpoint


class Site(NamedTuple):
    """Where one host's runtimes listen, and which peer they trust."""

    host: str
    peer: str
    key: str | None
    insecure: bool

    @property
    def loopback(self) -> bool:
        return TrustedPeers([self.host]).loopback

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of a `Runtime` that listens here."""
        trust = {"peers": [self.peer], "key": self.key, "insecure": self.insecure}
        return {"listen": f"tcp://{self.host}:0", **trust}


Answer = Callable[[Site, str, dict[str, Any]], Awaitable[Any]]
"""Carries out one of the other host's calls, or raises `ChildError`. The first is "start"."""


class Remote:
    """Calls the host that listens, one call at a time, as a `WorkerProcess` calls a worker.

    That host answers a long call with `[]` every second, and is then asked to go on. So a host that
    has disappeared is noticed long before a slow call would be given up.
    """

    def __init__(self, caller: calls.Caller, patience: float) -> None:
        self._caller, self._patience = caller, patience

    async def call(self, method: str, /, **arguments: Any) -> Any:
        deadline = anyio.current_time() + self._patience
        # A host that never answers is most often a wrong address, so it gets less time.
        silence = max(_LEAST_SILENCE, self._patience / (15 if method == "hello" else 3))
        answer = await self._caller.ask(json.dumps([method, arguments]).encode(), silence)
        while answer == _NOT_YET:
            if anyio.current_time() > deadline:
                raise PeerLostError(f"the listening host took over {self._patience:g} s for a call")
            answer = await self._caller.ask(b'["wait", {}]', silence)
        try:
            error, result = json.loads(answer)
        except (ValueError, TypeError, RecursionError):
            raise ChildError("the listening host's answer is not that of an akv command") from None
        if error is not None:
            raise ChildError(f"{error} (on the listening host)")
        return result


@asynccontextmanager
async def connect(
    command: str, rendezvous: Rendezvous, patience: float
) -> AsyncIterator[tuple[Remote, Site]]:
    """Begin a run of `akv command`. A call may then take `patience` seconds."""
    endpoint = rendezvous.endpoint()
    try:
        await resolve(endpoint.bare_host, endpoint.port)
    except (OSError, ValueError) as error:
        raise AddressError(f"cannot reach {endpoint.address}: {error}") from None
    with calls.calling(rendezvous.address, rendezvous.key) as caller:
        remote = Remote(caller, patience)
        try:
            await remote.call("hello", command=command)
        except UntrustedPeerError:
            raise UntrustedPeerError(
                f"{endpoint.address} refuses the handshake: give both hosts the same --key"
            ) from None
        assert caller.reached is not None
        ours, theirs = _host_towards(caller.reached), caller.reached.host
        try:
            await remote.call("start", host=theirs, peer=ours)
            yield remote, Site(ours, theirs, rendezvous.key, rendezvous.insecure)
        finally:
            with anyio.move_on_after(2, shield=True), suppress(AkvError, ChildError):
                await remote.call("goodbye")


async def listen(command: str, rendezvous: Rendezvous, answer: Answer, patience: float) -> None:
    """Serve one run of `akv command`, for the first caller that starts one.

    Raises:
        ChildError: The caller fell silent for `patience` seconds, or its last call failed.
    """
    endpoint = rendezvous.endpoint()
    keyring = None if rendezvous.key is None else Keyring(Keys(rendezvous.key, TrustedPeers(["*"])))
    try:
        listening = await listen_on(endpoint.bare_host, endpoint.port)
    except (OSError, ValueError) as refusal:
        raise AddressError(f"cannot listen on {endpoint.address}: {refusal}") from None
    packets = asyncio.Queue[list[bytes]]()
    with (
        listening,
        calls.context(linger_ms=1000) as zeromq,
        closing(ControlListener(zeromq, listening, keyring)) as router,
    ):
        async with anyio.create_task_group() as tasks:
            router.guard(tasks, lambda host, _: progress(f"refused {host}"))
            tasks.start_soon(router.port.read, lambda frames, _: packets.put_nowait(frames))
            progress(f"listening on {router.endpoint}")
            error = await _ServedRun(command, rendezvous, router, answer).serve(packets, patience)
            tasks.cancel_scope.cancel()
    if error is not None:
        raise ChildError(error)


class _ServedRun:
    """The listening host's half of a run. It admits one caller, and answers its calls."""

    def __init__(
        self, command: str, rendezvous: Rendezvous, router: ControlListener, answer: Answer
    ) -> None:
        self._command, self._rendezvous, self._router, self._answer = (
            command,
            rendezvous,
            router,
            answer,
        )
        self._caller: bytes | None = None
        self._call: asyncio.Future[Any] | None = None
        self._error: str | None = None  # why the latest call failed

    async def serve(self, packets: asyncio.Queue[list[bytes]], patience: float) -> str | None:
        """Return what went wrong, if anything did."""
        deadline = None
        try:
            while True:
                async with asyncio.timeout_at(deadline):
                    origin, *_, data = await packets.get()
                try:
                    method, arguments = msgspec.json.decode(data, type=tuple[str, dict[str, Any]])
                    if origin != self._caller and not self._admit(origin, method, arguments):
                        continue
                except (ValueError, KeyError, RecursionError, msgspec.DecodeError):
                    continue  # not from an akv command
                if method == "goodbye":
                    self._reply(origin)
                    return self._error
                await self._attend(origin, method, arguments)
                deadline = asyncio.get_running_loop().time() + patience
        except TimeoutError:
            return f"the other host has been silent for {patience:g} s"
        finally:
            if self._call is not None:
                self._call.cancel()
                await asyncio.gather(self._call, return_exceptions=True)

    async def _attend(self, origin: bytes, method: str, arguments: dict[str, Any]) -> None:
        if self._call is None:
            self._call = asyncio.ensure_future(self._answer(self._site, method, arguments))
        elif method != "wait":
            self._reply(origin, "its last call has not ended")
            return
        await asyncio.wait([self._call], timeout=_NOT_YET_AFTER)
        if not self._call.done():
            self._router.port.send(_NOT_YET, origin)
            return
        call, self._call, self._error = self._call, None, None
        try:
            self._reply(origin, result=call.result())
        except ChildError as failure:
            self._error = str(failure)
        except (ValueError, TypeError, KeyError, msgspec.ValidationError) as mistake:
            self._error = f"the arguments of {method!r} are wrong: {mistake!r}"
        if self._error is not None:
            self._reply(origin, self._error)

    def _admit(self, origin: bytes, method: str, arguments: dict[str, Any]) -> bool:
        """Answer a caller that has not started the run. Return whether this call starts it."""
        if self._caller is not None:
            self._reply(origin, f"`akv {self._command}` is serving another host")
        elif method == "hello":
            other = arguments.get("command") != self._command
            self._reply(origin, f"it runs `akv {self._command}`" if other else None)
        elif method == "start":
            host, peer = self._router.endpoint.host, parse_host(str(arguments["peer"]))
            if host in ("0.0.0.0", "[::]"):  # only the caller knows which address it has reached
                host = parse_host(str(arguments["host"]))
            self._site = Site(host, peer, self._rendezvous.key, self._rendezvous.insecure)
            self._caller = origin
            progress(f"serving {peer}")
        return origin == self._caller

    def _reply(self, origin: bytes, error: str | None = None, result: Any = None) -> None:
        self._router.port.send(json.dumps([error, result]).encode(), origin)


def _host_towards(peer: Endpoint) -> str:
    family = socket.AF_INET6 if ":" in peer.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:  # this sends nothing
        probe.connect((peer.bare_host, peer.port))
        return parse_host(probe.getsockname()[0])
