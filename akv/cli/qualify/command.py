"""Choosing the place and the paths of a run, running it, and printing the report."""

import ipaddress
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from akv.cli import hosts
from akv.cli.children import ChildError
from akv.cli.hosts import Remote, Rendezvous, Site
from akv.cli.qualify import listener
from akv.cli.qualify.crew import WorkerSet, survey
from akv.cli.qualify.options import Limits, Setup, load_setup
from akv.cli.qualify.parts import CHECKS
from akv.cli.qualify.records import Host
from akv.cli.qualify.report import QualifyReport
from akv.cli.qualify.schedule import rows_of
from akv.cli.terminal import print_json, progress
from akv.errors import AddressError, AkvError, ConfigError
from akv.runtime.control.keys import generate
from akv.ticket import parse_host
from akv.trust import TrustedPeers


class QualifyRequest(NamedTuple):
    """What the command line asks for.

    Attributes:
        only: The checks to run, or none for all.
        paths: The paths to check, or none for all.
        address: Where the workers listen, when they are all on this host.
        peer: The host that listens, for a run between two hosts.
        other_device: The keeper's device, for a run on one host.
    """

    mib: int
    only: list[str]
    paths: list[str]
    address: str | None
    peer: Rendezvous | None
    other_device: str | None


async def listen(rendezvous: Rendezvous, config: str | None, device: str, limits: Limits) -> int:
    rendezvous.endpoint()  # so that a mistake is reported before a worker starts
    return await listener.listen(rendezvous, _setup(config, device), limits)


async def run(
    request: QualifyRequest, config: str | None, device: str, limits: Limits, *, as_json: bool
) -> int:
    address = request.address and _own_address(request.address)
    if request.peer:
        request.peer.endpoint()
    setup = _setup(config, device)
    report = QualifyReport([await survey(setup, limits)], request.mib, setup.ignored)
    async with AsyncExitStack() as stack:
        remote, ours = None, report.hosts[0]
        if request.peer:
            connecting = hosts.connect("qualify", request.peer, 1.5 * limits.call)
            remote, site = await stack.enter_async_context(connecting)
            report.hosts.append(await _their_host(remote, ours))
        else:
            site = await stack.enter_async_context(_on_this_host(address or ours.address))
        if request.other_device:
            other = await survey(setup._replace(device=request.other_device), limits)
            ours.memory += f" and {other.memory}"
            ours.paths = [path for path in ours.paths if path in other.paths]
        if site.loopback and ours.ucx.pop("UCX_NET_DEVICES", None) is not None:
            progress("ignoring UCX_NET_DEVICES, which cannot apply on loopback: see --address")
        paths, report.address = _paths(report.hosts, request.paths), site.host
        workers = WorkerSet(setup, site, request.mib, limits, remote, request.other_device)
        await stack.enter_async_context(aclosing(workers))
        try:
            for path in paths:
                async for row in rows_of(workers, path, request.only or CHECKS, ours.models):
                    report.rows.append(row)
        except (ChildError, AkvError) as error:
            if not report.rows:
                raise
            report.error = str(error)  # what has been found so far still counts
        if remote is not None and report.error is None:
            with suppress(ChildError, AkvError):  # the report matters more
                await remote.call("verdict", status=report.exit_status)
    if as_json:
        print_json(report.as_json())
    else:
        print(*report.lines(), sep="\n")
    return report.exit_status


def _setup(config: str | None, device: str) -> Setup:
    setup = load_setup(config, device)
    if setup.ignored:
        names = ", ".join(setup.ignored)
        progress(f"ignoring {names}: the workers choose their own addresses, and open no store")
    return setup


def _own_address(text: str) -> str:
    try:
        host = parse_host(text)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.bind((str(ipaddress.ip_address(host.strip("[]"))), 0))
    except (ValueError, OSError):
        host = None
    if host is None or host in ("0.0.0.0", "[::]"):
        raise AddressError(f"--address must be one of this host's IP addresses, not {text!r}")
    return host


@asynccontextmanager
async def _on_this_host(address: str | None) -> AsyncIterator[Site]:
    """Yield where the workers listen. Beyond loopback, they share a key made for this run."""
    host = address or "127.0.0.1"
    if TrustedPeers([host]).loopback:
        yield Site(host, host, None, False)
        return
    with tempfile.TemporaryDirectory(prefix="akv-qualify-") as folder:
        generate(key := Path(folder, "key"))
        yield Site(host, host, str(key), False)


async def _their_host(remote: Remote, ours: Host) -> Host:
    try:
        theirs = msgspec.convert(await remote.call("survey"), Host)
    except msgspec.ValidationError as error:
        raise ChildError(f"the listening host has another release of akv: {error}") from None
    for what, here, there in (
        ("release of akv", ours.versions.get("akv-runtime"), theirs.versions.get("akv-runtime")),
        ("transport", ours.transport, theirs.transport),
    ):
        if here != there:
            raise ConfigError(f"both hosts need one {what}: this has {here}, the other {there!r}")
    return theirs


def _paths(found: list[Host], wanted: list[str]) -> list[str]:
    ours, *others = found
    usable = [
        path
        for path in ours.paths
        if all(path in other.paths and path not in ours.local_paths for other in others)
    ]
    where = "between these hosts" if others else "on this host"
    if not usable:
        raise ConfigError(f"the {ours.transport} transport has no path {where}")
    if unknown := [path for path in wanted if path not in usable]:
        raise ConfigError(
            f"with these options there is no path {unknown[0]!r} {where}, only {', '.join(usable)}"
        )
    return [path for path in usable if path in wanted or not wanted]
