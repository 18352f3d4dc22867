"""Starting an agent's UCX back end, on the devices and with the settings that akv has chosen."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from akv.backends import Network, TransportSpec
from akv_nixl import topology
from akv_nixl.catalog import Catalog
from akv_nixl.devices import Devices, Home, Reach, Way, allowed_by, choose, is_list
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
        self.loopback, self.settings, self.home = spec.loopback, UcxSettings(spec), Home(spec)
        self.on_other_rails: dict[Reach, float] = {}
        self._spec, self._consulted = spec, False

    @cached_property
    def gpu(self) -> Path | None:
        """The folder in /sys of the cache's GPU."""
        return topology.place_of(self._spec.device) if self._spec.memory == "cuda" else None

    def prepare(self, agent: Any) -> None:
        """This blocks. The first call is at the runtime's start, and shows what is wrong."""
        if not self._consulted:
            self.settings.consult(Catalog(agent))
            self._consulted = True
        self.settings.refuse_unsafe()  # UCX reads the environment anew for each agent
        self.home.locate()


@dataclass
class Backend:
    """One agent's back end.

    Attributes:
        shm_devices: Which of UCX's ways within a host it may use.
        way: Its only device, if it is made for peers that the interface of `listen` does not suit.
        rails: The ports of the peers that it is made for, if the nearest ones do not reach those.
    """

    ucx: Ucx
    shm_devices: str
    way: Way | None = None
    rails: tuple[str, ...] = ()
    reach: Reach = field(init=False)
    _devices: Devices = field(init=False)
    _endpoints: Endpoints = field(init=False)

    @property
    def listens_on(self) -> tuple[str, ...]:
        addresses = self._devices.addresses.values()
        return tuple(map(str, addresses)) if self.ucx.settings.allow_tcp else ()

    def create(self, agent: Any, name: str) -> None:
        self.ucx.prepare(agent)
        self._devices = devices = self._choose()
        ports = tuple(port.name for port in devices.ports)
        unused = "" if ports else self._why_no_ports()
        self.reach = Reach(self.listens_on, ports, str(self.ucx.home.address), unused)
        transports = self.ucx.settings.get("TLS", "all")
        if not (ports or self.ucx.settings.allow_tcp):
            raise ValueError(
                f"UCX_TLS, engine_config or ucx.conf sets TLS to {transports!r}, which leaves out "
                f"TCP, and {unused or 'this host has no RDMA device: add tcp'}"
            )
        if self.ucx.loopback and not all(each.is_loopback for each in self.reach.targets):
            raise ValueError(f"this runtime listens on loopback, and NIXL would have {self.reach}")
        settings = {
            "TCP_BRIDGE_ENABLE": "y",  # or UCX skips a bridge even if it is named
            # With this, UCX reads the routes whenever it starts to use an interface, and aborts
            # the process if no descriptor is free for that.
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
        # Only `device_list` can hold a list, and it overrides the environment. NIXL adds ":1" to
        # it, which the NUL hides from UCX.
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

    def connect(self, load: Callable[[], object], theirs: Reach) -> Network:
        """Call `load`, which loads a receiver's metadata, and return how UCX will write to it."""
        return network_of(self._endpoints.lanes_added_by(load), self.reach, theirs)

    def missed(self, theirs: Reach) -> bool:
        """Note that RDMA did not reach a receiver. Return whether other ports are next to try."""
        if self.rails:
            self.ucx.on_other_rails.pop(theirs, None)
        elif self._along_rails(theirs) is not None:
            self.ucx.on_other_rails[theirs] = time.monotonic()
            return True
        return False

    def note_write(self, theirs: Reach) -> None:
        if self.rails:
            self.ucx.on_other_rails[theirs] = time.monotonic()

    def outdated(self) -> bool:
        return self._choose().improve_on(self._devices)

    def detour(self, theirs: Reach) -> "Backend | None":
        """Describe a back end that suits a peer, unless this one does or none would.

        On each side, UCX connects only by an interface that has the best route to the other.
        """
        if self._shares_rdma(theirs):
            return self._along_rails(theirs) if theirs in self.ucx.on_other_rails else None
        if self.ucx.loopback or not self.ucx.settings.allow_tcp:
            return None
        ways = [
            Way(name, peer.version) for peer in theirs.targets for name in interfaces_toward(peer)
        ]
        if self._devices.addresses.keys() & ways:
            return None
        if self._choose().addresses.keys() & ways:
            return None  # this one is outdated, and a rotation will replace it
        allowed = allowed_by(self.ucx.settings.get("NET_DEVICES", "all"))
        permitted = (way for way in ways if way.interface == "lo" or allowed(way.interface))
        others = (Backend(self.ucx, self.shm_devices, way) for way in permitted)
        return next((each for each in others if each.way in each._choose().addresses), None)

    def may_need_detour_at(self, theirs: Reach) -> bool:
        """Whether a receiver's route back to this one has a say in which agent it should use."""
        on_loopback = all(each.is_loopback for each in theirs.targets)
        return bool(self.listens_on) and not (on_loopback or self._shares_rdma(theirs))

    def explain(self, theirs: Reach) -> str:
        return (
            f"NIXL has {self.reach} here, and {theirs} at the receiver. Give both workers a "
            "`listen` on one network, name the interfaces that join them in UCX_NET_DEVICES, or "
            'pass transport="tcp" on every worker'
        )

    def _shares_rdma(self, theirs: Reach) -> bool:
        return bool(self._devices.ports and theirs.ports)

    def _along_rails(self, theirs: Reach) -> "Backend | None":
        """On some fabrics, a port reaches only the ports that have its place in other hosts."""
        if not self._shares_rdma(theirs):
            return None
        other = Backend(self.ucx, self.shm_devices, rails=theirs.ports)
        return other if other._choose().ports != self._choose().ports else None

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
        if self.way:
            return "the RDMA ports have no peer"
        devices = settings.get("NET_DEVICES", "all")
        return f"UCX's NET_DEVICES is {devices!r}: unset it, or name an active RDMA port too"

    def _prefer(self, ports: list[Port]) -> list[Port]:
        settings = self.ucx.settings
        if self.ucx.loopback or self.way or not settings.allow_rdma:
            return []
        if len(ports) < 2 or is_list(settings.get("NET_DEVICES", "all")) or not self.ucx.gpu:
            return ports
        if self.rails:
            return [port for port in ports if port.name in self.rails] or ports
        return topology.nearest(self.ucx.gpu, ports)

    def _choose(self) -> Devices:
        settings, home = self.ucx.settings, self.ucx.home
        setting, versions = settings.get("NET_DEVICES", "all"), list(home.versions)
        if self.way:
            setting, versions = self.way.interface, [self.way.version]
        if families := settings.get("TCP_AF_PRIO", ""):
            versions = [_VERSIONS[each] for each in families.split(",") if each in _VERSIONS]
        return choose(home, setting, versions, self._prefer)
