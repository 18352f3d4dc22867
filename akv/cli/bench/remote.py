"""The benchmark between two hosts: one serves its receiver's process, and the other calls that."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, NamedTuple

import anyio

from akv.backends import resolve
from akv.cli import calls
from akv.cli.children import ChildError, spawn
from akv.cli.terminal import progress
from akv.errors import AddressError, AkvError, ConfigError
from akv.registry import Registry
from akv.runtime.data_sockets import listen_on
from akv.runtime.keyring import Keyring
from akv.runtime.keys import Keys
from akv.runtime.router import Router
from akv.ticket import Endpoint, parse_host

WORKER = "akv.cli.bench.worker"

_PATIENCE = 120.0
_FIRST_ANSWER = 20.0
_CALLS = {"open_link", "open_runtime", "close_runtime", "draw", "check", "idle", "run_bare"}
_CALLS |= {"expect_akv", "await_akv", "sample_lag", "paths"}


class Site(NamedTuple):
    """Where one side's runtime listens, and whom it trusts."""

    host: str
    peer: str
    key: str | None
    insecure: bool


class Remote:
    """Stands in for the `Child` that `listen` has."""

    def __init__(self, caller: calls.Caller) -> None:
        self._caller = caller

    async def call(self, method: str, /, **arguments: Any) -> Any:
        patience = _FIRST_ANSWER if method == "hello" else _PATIENCE
        error, result = json.loads(
            await self._caller.ask(json.dumps([method, arguments]).encode(), patience)
        )
        if error is not None:
            raise ChildError(f"{error} (on the listening host)")
        return result


@asynccontextmanager
async def connect(
    address: str, key: str | None, *, insecure: bool
) -> AsyncIterator[tuple[Remote, Site]]:
    endpoint = calls.endpoint_of(address)
    _check(endpoint.host, key, insecure=insecure)
    try:
        await resolve(endpoint.bare_host, endpoint.port)
    except (OSError, ValueError) as error:
        raise AddressError(f"cannot reach {endpoint.address}: {error}") from None
    with calls.calling(address, key) as caller:
        remote = Remote(caller)
        await remote.call("hello")
        assert caller.reached is not None
        ours, theirs = _host_towards(caller.reached), caller.reached.host
        await remote.call("start", host=theirs, peer=ours)
        try:
            yield remote, Site(ours, theirs, key, insecure)
        finally:
            with anyio.move_on_after(2, shield=True), suppress(AkvError, ChildError, ValueError):
                await remote.call("goodbye")


async def listen(address: str, key: str | None, *, insecure: bool) -> int:
    """Serve one run."""
    endpoint = calls.endpoint_of(address)
    _check(endpoint.host, key, insecure=insecure)
    keyring = None if key is None else Keyring(Keys(key, Registry(["*"])))
    try:
        listening = await listen_on(endpoint.bare_host, endpoint.port)
    except (OSError, ValueError) as refusal:
        raise AddressError(f"cannot listen on {endpoint.address}: {refusal}") from None
    packets = asyncio.Queue[list[bytes]]()
    with (
        listening,
        calls.context(linger_ms=1000) as zeromq,
        closing(Router(zeromq, listening, keyring)) as router,
    ):
        async with (
            spawn("receiver", WORKER, loopback=False) as child,
            anyio.create_task_group() as tasks,
        ):
            router.guard(tasks, lambda host, _: progress(f"refused {host}"))
            tasks.start_soon(router.port.read, lambda frames, _: packets.put_nowait(frames))
            progress(f"listening on {router.endpoint}")
            method, error = None, None
            while method != "goodbye" and error is None:
                with anyio.move_on_after(None if method is None else _PATIENCE) as waiting:
                    origin, *_, data = await packets.get()
                if waiting.cancelled_caught:
                    error = f"the other host has been silent for {_PATIENCE:g} s"
                    break
                try:
                    (method, arguments), result = json.loads(data), None
                    if method == "start":
                        site = Site(arguments["host"], arguments["peer"], key, insecure)
                        progress(f"measuring with {site.peer}")
                        await child.call("start", sends=False, site=site)
                    elif method in _CALLS:
                        result = await child.call(method, **arguments)
                except (ValueError, TypeError, KeyError):
                    continue  # not from a benchmark
                except ChildError as failure:
                    error = str(failure)
                router.port.send(json.dumps([error, result]).encode(), origin)
            tasks.cancel_scope.cancel()
    if error is not None:
        raise ChildError(error)
    return 0


def _host_towards(peer: Endpoint) -> str:
    family = socket.AF_INET6 if ":" in peer.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:  # this sends nothing
        probe.connect((peer.bare_host, peer.port))
        return parse_host(probe.getsockname()[0])


def _check(host: str, key: str | None, *, insecure: bool) -> None:
    if key is None and not insecure and not Registry([host]).loopback:
        raise ConfigError(
            "beyond loopback, give both sides the same --key (see `akv keygen`), or --insecure"
        )
