"""The checks, each with a remedy for what it finds."""

import asyncio
import os
import platform
import re
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
import zmq

import akv
from akv.backends import TransportSpec
from akv.cache.reservation import numa_nodes
from akv.cli.children import ChildError, spawn, together
from akv.cli.doctor import stores
from akv.cli.doctor.finding import Finding
from akv.cli.terminal import print_json, printable, progress
from akv.integrations.common.versions import SUPPORTED, check_version
from akv_nixl.settings import UcxSettings

RDMA_DEVICES = Path("/sys/class/infiniband")

_WORKER = "akv.cli.doctor.worker"
_PATIENCE = 120.0
_SHARED_MEMORY = {"sm", "shm", "mm", "posix", "sysv", "cma", "knem", "xpmem", "self"}
# In the tables that UCX_PROTO_INFO prints, a lane is written as transport/device.
_LANE = re.compile(r"\b(cma|knem|xpmem|posix|sysv|tcp|cuda_ipc|srd|(?:rc|dc|ud)\w*)/([\w:.-]+)")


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
    transport, ports = options.get("transport", "nixl"), _rdma_ports()
    for finding in _devices(ports):
        yield finding
    if transport == "nixl":
        yield (backends := await _backends())
        if backends.status == "error":
            return
    for device in ["cpu"] + ["cuda"] * (torch.cuda.is_available() and transport == "nixl"):
        async for finding in _self_tests(device, options):
            yield finding
    if active := [port for port, up in ports.items() if up]:
        progress("writing through the RDMA devices")
        yield await _between_hosts(active, transport, options.get("transport_options", {}))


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
    """Building a runtime checks all of it, and binds and registers nothing."""
    try:
        options = akv.load_options(config)
        cache = akv.Cache.from_tensors(torch.zeros(1, 1), "page token")
        akv.Runtime(cache, akv.Scope(model="doctor", revision="1"), **options)
    except akv.ConfigError as error:
        return Finding("settings", "error", str(error), "correct the file, or the variable"), {}
    settings, usual = vars(options["settings"]), vars(akv.Settings())
    changed = [f"{name}={value}" for name, value in settings.items() if value != usual[name]]
    changed += [
        f"{name}={options[name]!r}" for name in sorted(options.keys() - {"settings", "stores"})
    ]
    changed += [f"{len(options['stores'])} stores"] if "stores" in options else []
    return Finding("settings", "ok", ", ".join(changed) or "the defaults"), options


async def _stores(given: list[akv.StoreSettings]) -> list[Finding]:
    """All at once, so that those which are down cost their timeouts only once."""
    if given:
        progress("trying the stores")
    trials = (stores.examine(f"store {number}", each) for number, each in enumerate(given, 1))
    return await asyncio.gather(*trials)


def _rdma_ports() -> dict[str, bool]:
    """Whether each is active, by its name in UCX_NET_DEVICES."""
    states = sorted(RDMA_DEVICES.glob("*/ports/*/state"))
    return {f"{s.parents[2].name}:{s.parent.name}": "ACTIVE" in s.read_text() for s in states}


def _devices(ports: dict[str, bool]) -> Iterator[Finding]:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    cores, nodes = len(os.sched_getaffinity(0)), len(numa_nodes()) or 1
    detail = f"cores: {cores}, NUMA nodes: {nodes}, GPUs: {', '.join(gpus) or 'none'}"
    yield Finding("devices", "ok", f"{detail}, RDMA ports: {', '.join(ports) or 'none'}")
    if not gpus and Path("/dev/nvidiactl").exists():
        remedy = (
            "install a CUDA build of torch that fits the driver, and check CUDA_VISIBLE_DEVICES"
        )
        yield Finding(
            "devices", "warning", "there is an NVIDIA driver, and torch sees no GPU", remedy
        )
    if ports and not any(ports.values()):
        remedy = "check the cables, the switch and the subnet manager with `ibstat`"
        detail = "no RDMA port is active, so transfers between hosts use TCP"
        yield Finding("devices", "warning", detail, remedy)


async def _backends() -> Finding:
    remedy = 'pip install --force-reinstall nixl, or set transport = "tcp" on every worker'
    try:
        async with asyncio.timeout(_PATIENCE), spawn("doctor", _WORKER) as child:
            plugins = await child.call("backends")
    except (ChildError, TimeoutError) as error:
        return Finding("NIXL back ends", "error", str(error) or "NIXL did not load in time", remedy)
    if "UCX" not in plugins:
        return Finding("NIXL back ends", "error", f"UCX is not among {plugins}", remedy)
    return Finding("NIXL back ends", "ok", ", ".join(sorted(plugins)))


async def _self_tests(device: str, options: dict[str, Any]) -> AsyncIterator[Finding]:
    """Try the path that workers on this host would take, and then NIXL if that was another."""
    transport, settings = options.get("transport", "nixl"), options.get("settings", akv.Settings())
    given = options.get("transport_options", {})
    how = {
        "device": device,
        "transport": transport,
        "transport_options": {name: value for name, value in given.items() if name != "port"},
    }
    progress(f"moving 16 MiB of {device} memory between two processes")
    finding, path, lanes = await _self_test(f"{device} self-test", settings, how)
    if path == "nixl" and _only_tcp(lanes):
        detail = f"{finding.detail}: within a host, that is slow"
        remedy = (
            f"unless that is meant, allow {'sm' if device == 'cpu' else 'cuda_ipc'} in UCX_TLS "
            "and in engine_config's TLS, and keep staging_bytes above 0"
        )
        finding = Finding(finding.check, "warning", detail, remedy)
    yield finding
    if transport == "nixl" and path not in ("nixl", None):
        progress("moving them again through NIXL, which carries them between hosts")
        no_slots = akv.Settings(staging_bytes=0)  # every other path needs slots
        yield (await _self_test(f"{device} over NIXL", no_slots, how))[0]


async def _self_test(
    check: str, settings: akv.Settings, how: dict[str, Any]
) -> tuple[Finding, str | None, list[str]]:
    """Return the finding, the path that the bytes took if they arrived, and UCX's lanes."""
    how = how | {"settings": vars(settings)}
    with _ucx_log() as (env, log):
        try:
            async with (
                asyncio.timeout(_PATIENCE),
                spawn("sender", _WORKER, env) as one,
                spawn("receiver", _WORKER) as other,
            ):
                source, _ = await together(one.call("start", **how), other.call("start", **how))
                _, (path, rate) = await together(
                    one.call("send", source=source), other.call("receive", source=source)
                )
                await together(one.call("stop"), other.call("stop"))
        except (ChildError, TimeoutError) as error:
            remedy = "unset UCX_TLS and the other UCX_* variables, and see that loopback is up"
            return Finding(check, "error", str(error) or "it did not finish", remedy), None, []
        lanes = _lanes(log) if path == "nixl" else []  # UCX logs some as a runtime starts, too
    way = f"{path} ({', '.join(lanes)})" if lanes else path
    detail = f"the right bytes, over {way}, at {rate:.1f} GB/s for a first transfer"
    return Finding(check, "ok", detail), path, lanes


def _only_tcp(lanes: list[str]) -> bool:
    return bool(lanes) and all(lane.startswith("tcp/") for lane in lanes)


async def _between_hosts(ports: list[str], transport: str, options: dict[str, str]) -> Finding:
    check = "between hosts"
    if transport != "nixl":
        detail = f"the {transport} transport does not use this host's RDMA"
        return Finding(check, "warning", detail, 'set transport = "nixl" on every worker')
    ucx = UcxSettings(TransportSpec("akv-doctor", "cpu", 0, "", loopback=False, options=options))
    allowed = ucx.get("TLS", "") or "all"
    if allowed == "all" or allowed.startswith("^"):
        transports = "^sm,self" + allowed.removeprefix("all").replace("^", ",")
    else:
        transports = ",".join(name for name in allowed.split(",") if name not in _SHARED_MEMORY)
    devices = ucx.get("NET_DEVICES", "") or ",".join([*ports, "lo"])
    remedy = (
        "install rdma-core, give containers /dev/infiniband and IPC_LOCK, raise `ulimit -l`, and "
        "leave rc in UCX_TLS and the devices in UCX_NET_DEVICES"
    )
    with _ucx_log() as (env, log):
        try:
            async with asyncio.timeout(_PATIENCE), spawn("doctor", _WORKER, env) as child:
                await child.call("write_over", devices=devices, transports=transports)
        except (ChildError, TimeoutError) as error:
            return Finding(check, "error", str(error) or "a write did not finish", remedy)
        lanes = _lanes(log)
    if all(lane.startswith("tcp/") for lane in lanes):
        return Finding(check, "warning", f"it falls back to TCP, though {ports} are active", remedy)
    return Finding(check, "ok", f"over {', '.join(lanes)}")


@contextmanager
def _ucx_log() -> Iterator[tuple[dict[str, str], Path]]:
    """No call says which path UCX has chosen, but it can be told to log that."""
    with tempfile.TemporaryDirectory(prefix="akv-doctor-") as folder:
        log = Path(folder, "ucx.log")
        log.touch()
        yield os.environ | {"UCX_PROTO_INFO": "y", "UCX_LOG_FILE": str(log)}, log


def _lanes(log: Path) -> list[str]:
    """Those of the last row of the last table of writes, which is for the largest sizes."""
    lanes, writing = list[str](), False
    for line in log.read_text(errors="replace").splitlines():
        if " by " in line:
            writing = "remote memory write" in line
        elif writing and "..inf" in line:
            lanes = ["/".join(lane) for lane in _LANE.findall(line)] or lanes
    return list(dict.fromkeys(lanes))
