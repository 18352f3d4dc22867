"""The doctor's checks. Each finding that is not "ok" comes with a remedy."""

import asyncio
import os
import platform
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
import zmq

import akv
from akv.backends import Network
from akv.cache.reservation import numa_nodes
from akv.cli import loopback
from akv.cli.children import ChildError, spawn, together
from akv.cli.doctor import rdma, stores, tiers
from akv.cli.doctor.finding import Finding
from akv.cli.terminal import print_json, printable, progress
from akv.integrations.common.versions import SUPPORTED, check_version
from akv.prefix.tier import Tier
from akv.runtime.load_backends import tier_of
from akv_nixl.network import rdma_ports

_WORKER = "akv.cli.doctor.worker"
_PATIENCE = 120.0


async def run(config: str | None, *, as_json: bool) -> int:
    findings = []
    async for finding in _examine(config):
        findings.append(finding)
        if not as_json:
            remedy = f"\n{'':24}Remedy: {finding.remedy}" if finding.remedy else ""
            print(
                printable(f"{finding.status:8}{finding.check:16}{finding.detail}{remedy}"),
                flush=True,
            )
    healthy = all(finding.status != "error" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": [finding._asdict() for finding in findings]})
    return 0 if healthy else 1


async def _examine(config: str | None) -> AsyncIterator[Finding]:
    for finding in _versions(), *_engines():
        yield finding
    settings, options = _settings(config)
    yield settings
    for finding in await _stores(options.get("stores", [])):
        yield finding
    transport, given = options.get("transport", "nixl"), options.get("transport_options", {})
    given = {name: value for name, value in given.items() if name != "port"}
    for finding in *_devices(), *rdma.examine(torch.cuda.device_count()):
        yield finding
    if transport == "nixl":
        yield (backends := await _backends(given.get("backend", "UCX")))
        if backends.status == "error":
            return
    devices, tested = ["cpu"] + ["cuda"] * (torch.cuda.is_available() and transport == "nixl"), True
    for device in devices:
        how = {"device": device, "transport": transport, "transport_options": given}
        async for finding in _self_tests(options.get("settings", akv.Settings()), how):
            tested &= not loopback.is_refusal(finding.detail)
            yield finding
    if rdma_ports({}) or not tested:
        progress("writing as if to another host")
        yield await _between_hosts(devices[-1], transport, given)


def _versions() -> Finding:
    found = [f"Python {platform.python_version()}", f"libzmq {zmq.zmq_version()}"]
    for name in "akv-runtime", "nixl", "torch", "numpy", "anyio":
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    if not zmq.has("curve"):
        remedy = "install pyzmq from a wheel: this libzmq has no CURVE, so keys cannot be used"
        return Finding("versions", "warning", ", ".join(found), remedy)
    return Finding("versions", "ok", ", ".join(found))


def _engines() -> Iterator[Finding]:
    """An engine is not imported, which would take many seconds and may need a GPU."""
    for engine in SUPPORTED:
        try:
            check_version(engine, found := version(engine))
        except PackageNotFoundError:
            continue
        except akv.ConfigError as error:  # a warning, since akv may be here for another engine
            detail, _, remedy = str(error).partition(": ")
            yield Finding(engine, "warning", detail, remedy)
        else:
            yield Finding(engine, "ok", f"{engine} {found}, which akv supports")


def _settings(config: str | None) -> tuple[Finding, dict[str, Any]]:
    """Check the options by building a runtime, which binds and registers nothing."""
    try:
        options = akv.load_options(config)
        only_beyond_loopback = _build(options)
    except akv.ConfigError as error:
        return Finding("settings", "error", str(error), "correct the file, or the variable"), {}
    if only_beyond_loopback:
        remedy = "this is as it should be if every worker is given a `listen` beyond loopback"
        return Finding("settings", "warning", only_beyond_loopback, remedy), options
    settings, usual = vars(options["settings"]), vars(akv.Settings())
    changed = [f"{name}={value}" for name, value in settings.items() if value != usual[name]]
    changed += [
        f"{name}={options[name]!r}" for name in sorted(options.keys() - {"settings", "stores"})
    ]
    changed += [f"{len(options['stores'])} stores"] if "stores" in options else []
    return Finding("settings", "ok", ", ".join(changed) or "the defaults"), options


def _build(options: dict[str, Any]) -> str | None:
    """Raise `ConfigError` for bad options, but only return the refusal if they lack a `listen`.

    A worker may get its `listen` from its engine. So options that are refused on loopback are tried
    again with an address that is reserved for documentation. Nothing binds it.
    """
    cache = akv.Cache.from_tensors(torch.zeros(1, 1), "page token")
    build = partial(akv.Runtime, cache, akv.Scope(model="doctor", revision="1"))
    try:
        build(**options)
    except akv.ConfigError as error:
        if "listen" in options or not loopback.is_refusal(str(error)):
            raise
        elsewhere: dict[str, Any] = {
            "listen": "tcp://192.0.2.1:0",
            "peers": ["*"],
            "insecure": "key" not in options,
        }
        build(**elsewhere | options)
        return str(error)
    return None


async def _stores(given: list[akv.StoreSettings]) -> list[Finding]:
    """Try all the stores at once, so that the timeouts of any that are down overlap."""
    if given:
        progress("trying the stores")

    async def examine(check: str, settings: akv.StoreSettings) -> Finding:
        if isinstance(tier := tier_of(settings), Tier):
            return await stores.examine(check, settings)
        return tiers.examine(check, tier)

    return await asyncio.gather(*(examine(f"store {n}", each) for n, each in enumerate(given, 1)))


def _devices() -> Iterator[Finding]:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    cores, nodes = len(os.sched_getaffinity(0)), len(numa_nodes()) or 1
    detail = f"cores: {cores}, NUMA nodes: {nodes}, GPUs: {', '.join(gpus) or 'none'}"
    yield Finding("devices", "ok", detail)
    if not gpus and Path("/dev/nvidiactl").exists():
        remedy = (
            "install a CUDA build of torch that fits the driver, and check CUDA_VISIBLE_DEVICES"
        )
        yield Finding(
            "devices", "warning", "there is an NVIDIA driver, and torch sees no GPU", remedy
        )


async def _backends(wanted: str) -> Finding:
    remedy = 'pip install --force-reinstall nixl, or set transport = "tcp" on every worker'
    try:
        async with asyncio.timeout(_PATIENCE), spawn("doctor", _WORKER) as child:
            plugins = await child.call("backends")
    except (ChildError, TimeoutError) as error:
        return Finding("NIXL back ends", "error", str(error) or "NIXL did not load in time", remedy)
    if wanted.lower() not in map(str.lower, plugins):
        return Finding("NIXL back ends", "error", f"{wanted} is not among {plugins}", remedy)
    return Finding("NIXL back ends", "ok", ", ".join(sorted(plugins)))


async def _self_tests(settings: akv.Settings, how: dict[str, Any]) -> AsyncIterator[Finding]:
    """Try the path that workers on this host would take, and then NIXL if that was another."""
    device = how["device"]
    progress(f"moving 16 MiB of {device} memory between two processes")
    finding, path = await _self_test(f"{device} self-test", settings, how)
    if path == "nixl":
        detail = f"{finding.detail}: within a host, that is slow"
        remedy = (
            f"unless that is meant, allow {'sm' if device == 'cpu' else 'cuda_ipc'} in UCX_TLS "
            "and in engine_config's TLS, and keep staging_bytes above 0"
        )
        finding = Finding(finding.check, "warning", detail, remedy)
    yield finding
    if how["transport"] == "nixl" and path not in ("nixl", None):
        progress("moving them again through NIXL, which carries them between hosts")
        no_slots = akv.Settings(staging_bytes=0)  # every other path needs slots
        yield (await _self_test(f"{device} over NIXL", no_slots, how))[0]


async def _self_test(
    check: str, settings: akv.Settings, how: dict[str, Any]
) -> tuple[Finding, str | None]:
    """Return the finding, and the path that the bytes took if they arrived."""
    how = how | {"settings": vars(settings)}
    try:
        async with (
            asyncio.timeout(_PATIENCE),
            spawn("sender", _WORKER) as one,
            spawn("receiver", _WORKER) as other,
        ):
            source, _ = await together(one.call("start", **how), other.call("start", **how))
            _, (path, lanes, rate) = await together(
                one.call("send", source=source), other.call("receive", source=source)
            )
            await together(one.call("stop"), other.call("stop"))
    except (ChildError, TimeoutError) as error:
        if loopback.is_refusal(str(error)):
            remedy = "`akv qualify` tests these settings beyond loopback"
            return Finding(check, "warning", f"it could not run: {error}", remedy), None
        remedy = "unset UCX_TLS and the other UCX_* variables, and see that loopback is up"
        return Finding(check, "error", str(error) or "it did not finish", remedy), None
    way = f"{path} ({', '.join(lanes)})" if lanes else path
    detail = f"the right bytes, over {way}, at {rate:.1f} GB/s for a first transfer"
    return Finding(check, "ok", detail), path


async def _between_hosts(device: str, transport: str, options: dict[str, str]) -> Finding:
    check = "between hosts"
    if transport != "nixl":
        detail = f"the {transport} transport does not use this host's RDMA"
        return Finding(check, "warning", detail, 'set transport = "nixl" on every worker')
    if (backend := options.get("backend", "UCX")).upper() != "UCX":
        remedy = f"install {backend}'s libraries and its provider for the card, as for bare NIXL"
    elif rdma_ports({}):
        remedy = (
            "see to the warnings above, install rdma-core's provider for the card, and leave rc in "
            "UCX_TLS and the ports in UCX_NET_DEVICES"
        )
    else:
        remedy = "give this host an RDMA port, or let UCX_TLS and UCX_NET_DEVICES allow TCP"
    try:
        async with asyncio.timeout(_PATIENCE), spawn("doctor", _WORKER, loopback=False) as child:
            network = Network(*await child.call("write_over", device=device, options=options))
    except (ChildError, TimeoutError) as error:
        return Finding(check, "error", str(error) or "a write did not finish", remedy)
    if network.kind == "tcp":
        cause = f": {network.fallback}" if network.fallback else ""
        return Finding(check, "warning", f"it falls back to TCP{cause}", remedy)
    return Finding(check, "ok", f"over {', '.join(network.lanes) or network.kind}")
