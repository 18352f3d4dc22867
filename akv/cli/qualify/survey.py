"""Finding out what a host has, for choosing the paths to check and for the report."""

import os
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from ipaddress import IPv4Address

import torch

import akv
from akv.backends import Revocation, TransportFactory, TransportSpec
from akv.cli.bench.models import MODELS
from akv.cli.qualify.options import Setup
from akv.cli.qualify.records import Host
from akv.copy import shared_slots
from akv.settings import staging_of
from akv.ticket import parse_host
from akv_nixl.network import interfaces, rdma_ports


def device_of(name: str) -> torch.device:
    """Return the device, which becomes this thread's current one."""
    if (device := torch.device(name)).type == "cpu":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f"--device {name} needs a GPU and a CUDA build of torch, which sees none")
    if (index := device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"--device {name} names a GPU that is not there: torch sees {count}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def survey(setup: Setup, device: torch.device, factory: TransportFactory) -> Host:
    """Describe this host. A factory acquires nothing, so nothing listens on the address below."""
    on_host, options = device.type == "cpu", setup.transport_options
    spec = TransportSpec("qualify", device.type, device.index or 0, "0.0.0.0", False, options)
    transport, settings = factory(spec), akv.Settings(**setup.settings)
    mapped = [path.name for path in transport.paths if path.revocation is Revocation.WITH_WRITER]
    local = [shared_slots.NAME] * (transport.shared_slots and on_host) + mapped
    if not staging_of(settings, on_host=on_host).working:  # each of those needs slots
        local = []
    usual, (ports, address) = vars(akv.Settings()), rdma()
    return Host(
        name=platform.node(),
        versions=_versions(device),
        memory="host memory" if on_host else f"{device} ({torch.cuda.get_device_name(device)})",
        transport=setup.transport,
        transport_options=options,
        settings={name: value for name, value in setup.settings.items() if value != usual[name]},
        ucx={name: value for name, value in os.environ.items() if name.startswith("UCX_")},
        rdma_ports=ports,
        address=address,
        paths=local + [path.name for path in transport.paths if path.name not in mapped],
        local_paths=local,
        models=list(MODELS),
    )


def _versions(device: torch.device) -> dict[str, str]:
    found = {}
    for name in "akv-runtime", "nixl", "torch", "numpy":
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    if device.type == "cuda":
        found["CUDA"] = str(torch.version.cuda)
    return found | {"Python": platform.python_version(), "Linux": platform.release()}


def rdma() -> tuple[list[str], str | None]:
    """Return the active RDMA ports, and an address to listen on.

    That is a port's own address. If no port has one, as on InfiniBand, it is another link's.
    """
    known = interfaces(IPv4Address("127.0.0.1"))
    if not (ports := rdma_ports(known)):
        return [], None
    links = [link for link in known.values() if link.is_link and link.running]
    links.sort(key=lambda link: link.is_bridge)
    own = sorted((each for port in ports for each in port.addresses), key=lambda each: each.version)
    others = (link.usable[each] for each in (4, 6) for link in links if each in link.usable)
    address = next(iter([*own, *others]), None)
    return [port.name for port in ports], None if address is None else parse_host(str(address))
