"""Starting an agent's UCX back end, on the devices and with the settings that akv has chosen."""

from dataclasses import dataclass, field
from typing import Any

from akv.backends import TransportSpec
from akv_nixl.catalog import Catalog
from akv_nixl.devices import Devices, Home, Reach, Way, allowed_by, choose
from akv_nixl.listeners import require_free_port
from akv_nixl.network import interfaces_toward
from akv_nixl.settings import UcxSettings

_FAMILIES = {4: "inet", 6: "inet6"}
_VERSIONS = {family: version for version, family in _FAMILIES.items()}


class Ucx:
    """What the agents of one runtime have in common."""

    def __init__(self, spec: TransportSpec) -> None:
        self.loopback, self.settings, self.home = spec.loopback, UcxSettings(spec), Home(spec)
        self._consulted = False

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
    """

    ucx: Ucx
    shm_devices: str
    way: Way | None = None
    _devices: Devices = field(init=False)

    @property
    def reach(self) -> Reach:
        return Reach(self.listens_on, bool(self._devices.ports), str(self.ucx.home.address))

    @property
    def listens_on(self) -> tuple[str, ...]:
        addresses = self._devices.addresses.values()
        return tuple(map(str, addresses)) if self.ucx.settings.allow_tcp else ()

    def create(self, agent: Any) -> None:
        self.ucx.prepare(agent)
        self._devices = devices = self._choose()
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
        settings |= self.ucx.settings.own
        # Without TCP_CONN_NB, one unreachable peer blocks the agent's thread for seconds.
        settings |= {"TCP_CONN_NB": "y", "SHM_DEVICES": self.shm_devices}
        # Only `device_list` can hold a list, and it overrides the environment. NIXL adds ":1" to
        # it, which the NUL hides from UCX.
        names = ",".join(devices.names)
        config = ",".join(f"{name}={value}" for name, value in settings.items())
        require_free_port(self.listens_on, self.ucx.settings.get("TCP_PORT_RANGE", "0"))
        try:
            agent.createBackend("UCX", {"device_list": f"{names}\0", "engine_config": config})
        except Exception as error:
            transports = self.ucx.settings.get("TLS", "all")
            raise RuntimeError(
                f"UCX did not open the devices {names!r} with the transports {transports!r} "
                f"({error}), and has logged why"
            ) from error

    def outdated(self) -> bool:
        return self._choose().improve_on(self._devices)

    def detour(self, theirs: Reach) -> "Backend | None":
        """Describe a back end that suits a peer, unless this one does or none would.

        On each side, UCX connects only by an interface that has the best route to the other.
        """
        if self.ucx.loopback or not self.ucx.settings.allow_tcp or self._shares_rdma(theirs):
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
        return bool(self._devices.ports) and theirs.rdma

    def _choose(self) -> Devices:
        settings, home = self.ucx.settings, self.ucx.home
        setting, versions = settings.get("NET_DEVICES", "all"), list(home.versions)
        if self.way:
            setting, versions = self.way.interface, [self.way.version]
        if families := settings.get("TCP_AF_PRIO", ""):
            versions = [_VERSIONS[each] for each in families.split(",") if each in _VERSIONS]
        rdma = settings.allow_rdma and not (self.ucx.loopback or self.way)
        return choose(home, setting, versions, rdma=rdma)
