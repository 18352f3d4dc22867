"""The benchmark between two hosts: one serves its receiver's process, and the other calls that."""

import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import anyio
import zmq

from akv.cli import calls
from akv.cli.children import ChildError, spawn
from akv.cli.terminal import progress
from akv.errors import AddressError, AkvError, ConfigError
from akv.registry import Registry
from akv.runtime import handshakes
from akv.runtime.keys import Keys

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
        family, *_, place = (await anyio.getaddrinfo(endpoint.host.strip("[]"), endpoint.port))[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:  # this sends nothing
            probe.connect(place)
            ours, theirs = (f"[{h}]" if ":" in h else h for h in (probe.getsockname()[0], place[0]))
    except OSError as error:
        raise AddressError(f"cannot reach {endpoint.address}: {error}") from None
    with calls.calling(address, key) as caller:
        remote = Remote(caller)
        await remote.call("hello")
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
    keys = None if key is None else Keys(key, Registry(["*"]))
    with calls.context() as zeromq:
        router = zeromq.socket(zmq.ROUTER)
        router.ipv6, router.linger = endpoint.host.startswith("["), 1000
        doorman = keys and handshakes.guard(router, keys)
        try:
            router.bind(endpoint.address)
        except zmq.ZMQError as refusal:
            raise AddressError(f"cannot listen on {endpoint.address}: {refusal}") from None
        async with (
            spawn("receiver", WORKER, loopback=False) as child,
            anyio.create_task_group() as tasks,
        ):
            if keys and doorman:
                tasks.start_soon(
                    handshakes.admit, doorman, keys, lambda h, _: progress(f"refused {h}")
                )
            progress(f"listening on {router.getsockopt_string(zmq.LAST_ENDPOINT)}")
            method, error = None, None
            while method != "goodbye" and error is None:
                if not await router.poll(None if method is None else 1000 * _PATIENCE):
                    error = f"the other host has been silent for {_PATIENCE:g} s"
                    break
                origin, *_, data = await router.recv_multipart()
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
                await router.send_multipart([origin, json.dumps([error, result]).encode()])
            tasks.cancel_scope.cancel()
    if error is not None:
        raise ChildError(error)
    return 0


def _check(host: str, key: str | None, *, insecure: bool) -> None:
    if key is None and not insecure and not Registry([host]).loopback:
        raise ConfigError(
            "beyond loopback, give both sides the same --key (see `akv keygen`), or --insecure"
        )
