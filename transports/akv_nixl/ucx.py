"""Starting an agent's UCX back end, on the devices and with the settings that akv has chosen."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from akv.backends import Network, TransportSpec
from akv_nixl import topology
from akv_nixl.config_tables import UcxConfigTables
from akv_nixl.devices import (
    AgentAddresses,
    Devices,
    HomeAddress,
    TcpDevice,
    allowed_by,
    choose,
    is_list,
)
from akv_nixl.lanes import Endpoints, network_of
from akv_nixl.listeners import require_free_port
from akv_nixl.network import Port, interfaces_toward, rdma_cards
from akv_nixl.obstacles import memlock_hint, no_port, require_lockable
from akv_nixl.settings import UcxSettings

_FAMILIES = {4: "inet", 6: "inet6"}
_VERSIONS = {family: version for version, family in _FAMILIES.items()}


class Ucx:
    """What the agents of one runtime have in common.

    Attributes:
        on_other_rails: The receivers that this runtime's nearest RDMA ports did not reach, and when
            each was last written to.
    """

    def __init__(self, spec: TransportSpec) -> None:
        self.loopback = spec.loopback
        self.settings, self.home = UcxSettings(spec), HomeAddress(spec)
        self.on_other_rails: dict[AgentAddresses, float] = {}
        self._spec, self._consulted = spec, False

    @cached_property
    def gpu(self) -> Path | None:
        """The folder in /sys of the cache's GPU."""
        return topology.place_of(self._spec.device) if self._spec.memory == "cuda" else None

    def prepare(self, agent: Any) -> None:
        """Check the settings and find the runtime's address, before a back end is made.

        This blocks. The first call is at the runtime's start, so mistakes show there.
        """
        if not self._consulted:
            self.settings.consult(UcxConfigTables(agent))
            self._consulted = True
        self.settings.refuse_unsafe()  # UCX reads the environment anew for each agent
        self.home.locate()


@dataclass
class UcxBackend:
    """The UCX back end of one agent, with the devices that were chosen for it.

    Attributes:
        shm_devices: UCX's `SHM_DEVICES`, which chooses its transports within a host.
        tcp_device: The only device of an extra agent, for peers that the interface of `listen`
            does not reach.
        rails: For an extra agent, the RDMA ports of the peers that the nearest ports do not reach.
    """

    ucx: Ucx
    shm_devices: str
    tcp_device: TcpDevice | None = None
    rails: tuple[str, ...] = ()
    addresses: AgentAddresses = field(init=False)
    _devices: Devices = field(init=False)
    _endpoints: Endpoints = field(init=False)

    @property
    def listens_on(self) -> tuple[str, ...]:
        addresses = self._devices.addresses.values()
        return tuple(map(str, addresses)) if self.ucx.settings.allow_tcp else ()

    def create(self, agent: Any, name: str) -> None:
        self.ucx.prepare(agent)
        self._devices = devices = self.choose_devices()
        ports = tuple(port.name for port in devices.ports)
        unused = "" if ports else self._why_no_ports()
        self.addresses = AgentAddresses(self.listens_on, ports, str(self.ucx.home.address), unused)
        transports = self.ucx.settings.get("TLS", "all")
        if not (ports or self.ucx.settings.allow_tcp):
            raise ValueError(
                f"UCX_TLS, engine_config or ucx.conf sets TLS to {transports!r}, which leaves out "
                f"TCP, and {unused or 'this host has no RDMA device: add tcp'}"
            )
        if self.ucx.loopback and not all(each.is_loopback for each in self.addresses.targets):
            raise ValueError(
                f"this runtime listens on loopback, and NIXL would have {self.addresses}"
            )
        settings = {
            "TCP_BRIDGE_ENABLE": "y",  # or UCX skips a bridge even if it is named
            # If this were on, UCX would read the routes whenever it starts to use an interface, and
            # abort the process if no descriptor were free for that.
            "TCP_PREFER_DEFAULT": "n",
        }
        if devices.version:
            settings["TCP_AF_PRIO"] = _FAMILIES[devices.version]
        if ports:
            # UCX spreads a write over every lane that it rates at a quarter of the best or more.
            # A TCP lane among RDMA's would keep a core busy on each side.
            settings["TCP_MAX_BW"] = "100MBs"
        if len(ports) > topology.NIXL_RAILS and self.ucx.gpu:
            settings["MAX_RMA_RAILS"] = str(topology.rails(self.ucx.gpu, devices.ports))
        settings |= self.ucx.settings.own
        # Without TCP_CONN_NB, one unreachable peer blocks the agent's thread for seconds.
        settings |= {"TCP_CONN_NB": "y", "SHM_DEVICES": self.shm_devices}
        # NIXL splits `engine_config` at each comma, so only `device_list` can hold a list. It also
        # overrides the environment. NIXL adds ":1" to it, which the NUL hides from UCX.
        names = ",".join(devices.names)
        config = ",".join(f"{name}={value}" for name, value in settings.items())
        require_free_port(self.listens_on, self.ucx.settings.get("TCP_PORT_RANGE", "0"))
        require_lockable(len(ports))
        parameters = {"device_list": f"{names}\0", "engine_config": config}
        try:
            self._endpoints = Endpoints(name, partial(agent.createBackend, "UCX", parameters))
        except Exception as error:
            raise RuntimeError(
                f"UCX did not open the devices {names!r} with the transports {transports!r} "
                f"({error}), and has logged why{memlock_hint()}"
            ) from error

    def connect(self, load: Callable[[], object], theirs: AgentAddresses) -> Network:
        """Call `load`, which loads a receiver's metadata, and return how UCX will write to it."""
        return network_of(self._endpoints.lanes_added_by(load), self.addresses, theirs)

    def missed(self, theirs: AgentAddresses) -> bool:
        """Note that RDMA did not reach a receiver. Return whether other ports are worth a try."""
        if self.rails:
            self.ucx.on_other_rails.pop(theirs, None)
        elif self._along_rails(theirs) is not None:
            self.ucx.on_other_rails[theirs] = time.monotonic()
            return True
        return False

    def note_write(self, theirs: AgentAddresses) -> None:
        if self.rails:
            self.ucx.on_other_rails[theirs] = time.monotonic()

    def outdated(self) -> bool:
        return self.choose_devices().improve_on(self._devices)

    def extra_for(self, theirs: AgentAddresses) -> "UcxBackend | None":
        """Return the back end of an extra agent for a peer, or `None` if none is needed or helps.

        On each side, UCX connects only by an interface that has the best route to the other.
        """
        if self._shares_rdma(theirs):
            return self._along_rails(theirs) if theirs in self.ucx.on_other_rails else None
        if self.ucx.loopback or not self.ucx.settings.allow_tcp:
            return None
        routed = [
            TcpDevice(name, peer.version)
            for peer in theirs.targets
            for name in interfaces_toward(peer)
        ]
        if self._devices.addresses.keys() & routed:
            return None
        if self.choose_devices().addresses.keys() & routed:
            return None  # this one is outdated, and a rotation will replace it
        allowed = allowed_by(self.ucx.settings.get("NET_DEVICES", "all"))
        permitted = (each for each in routed if each.interface == "lo" or allowed(each.interface))
        others = (UcxBackend(self.ucx, self.shm_devices, each) for each in permitted)
        return next(
            (each for each in others if each.tcp_device in each.choose_devices().addresses), None
        )

    def may_need_extra_agent_at(self, theirs: AgentAddresses) -> bool:
        """Whether the receiver must be asked which agent to use, as its route back decides that."""
        on_loopback = all(each.is_loopback for each in theirs.targets)
        return bool(self.listens_on) and not (on_loopback or self._shares_rdma(theirs))

    def explain(self, theirs: AgentAddresses) -> str:
        return (
            f"NIXL has {self.addresses} here, and {theirs} at the receiver. Give both workers a "
            "`listen` on one network, name the interfaces that join them in UCX_NET_DEVICES, or "
            'pass transport="tcp" on every worker'
        )

    def _shares_rdma(self, theirs: AgentAddresses) -> bool:
        return bool(self._devices.ports and theirs.ports)

    def _along_rails(self, theirs: AgentAddresses) -> "UcxBackend | None":
        """Return a back end on the ports that have the names of the peer's, if those differ.

        On some fabrics, a port reaches only the ports that have the same position in other hosts.
        """
        if not self._shares_rdma(theirs):
            return None
        other = UcxBackend(self.ucx, self.shm_devices, rails=theirs.ports)
        return other if other.choose_devices().ports != self.choose_devices().ports else None

    def _why_no_ports(self) -> str:
        settings = self.ucx.settings
        if not rdma_cards():
            return ""
        if obstacle := no_port():
            return str(obstacle)
        if self.ucx.loopback:
            return "a runtime that listens on loopback does not use RDMA: listen beyond loopback"
        if not settings.allow_rdma:
            return f"UCX's TLS is {settings.get('TLS', 'all')!r}: unset it, or allow rc"
        if self.tcp_device:
            return "the RDMA ports have no peer"
        devices = settings.get("NET_DEVICES", "all")
        return f"UCX's NET_DEVICES is {devices!r}: unset it, or name an active RDMA port too"

    def _prefer(self, ports: list[Port]) -> list[Port]:
        settings = self.ucx.settings
        if self.ucx.loopback or self.tcp_device or not settings.allow_rdma:
            return []
        if len(ports) < 2 or is_list(settings.get("NET_DEVICES", "all")) or not self.ucx.gpu:
            return ports
        if self.rails:
            return [port for port in ports if port.name in self.rails] or ports
        return topology.nearest(self.ucx.gpu, ports)

    def choose_devices(self) -> Devices:
        settings, home = self.ucx.settings, self.ucx.home
        setting, versions = settings.get("NET_DEVICES", "all"), list(home.versions)
        if self.tcp_device:
            setting, versions = self.tcp_device.interface, [self.tcp_device.version]
        if families := settings.get("TCP_AF_PRIO", ""):
            versions = [_VERSIONS[each] for each in families.split(",") if each in _VERSIONS]
        return choose(home, setting, versions, self._prefer)
