"""A runtime's paths, with the slots of each, and the copy engines that serve them."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar, cast

from akv.backends import Gateway, Inlet, Outlet, Path, Region, Revocation, Transport
from akv.cache.device import HOST, may_span_allocations
from akv.cache.internals import CacheInternals
from akv.copy.copier import copier_for
from akv.copy.disposable import GatewayWithSlots
from akv.copy.orders import MOST_SLOTS, Event, Slots
from akv.copy.receiver import ReceiveEngine
from akv.copy.sender import SendEngine
from akv.copy.shared_slots import shared_slots
from akv.copy.slots import DeviceSlots, HostSlots
from akv.copy.threads import AdaptiveCopier, CopyThread
from akv.protocol.messages import PathProfile
from akv.settings import Settings, staging_of

# A chunk of this size stays in a CPU's cache from its gather to its scatter. Shared slots make two
# copies where a socket makes four, and so take twice as much.
HOST_CHUNK = 2 << 20

G = TypeVar("G", bound=Gateway)

_Memory = HostSlots | DeviceSlots


def reaches_pages(transport: Transport, cache: CacheInternals) -> bool:
    """Whether the transport may register the cache. If not, it is given only slots.

    A reservation on a GPU is many allocations side by side, and so is one of torch's expandable
    segments. UCX registers some ranges of those wrongly, and most of its releases register only the
    first allocation.
    """
    reserved = cache.device.type != "cpu" and any(view.reservation for view in cache.views)
    if reserved or transport.memory != cache.device.type or _proves_nothing(transport):
        return False
    return not may_span_allocations(view.tensor for view in cache.views)


def _proves_nothing(transport: Transport) -> bool:
    return all(path.revocation is Revocation.UNPROVEN for path in transport.paths)


class Paths:
    """The paths that this runtime offers, and their slots. Building it allocates, and may block.

    Attributes:
        all: The best first.
        profiles: What peers are told of each.
        pages: The cache's memory, for the gateways that are opened from now on.
    """

    def __init__(self, transport: Transport, cache: CacheInternals, settings: Settings) -> None:
        device, on_host = cache.device, cache.device.type == "cpu"
        self.slot_bytes, self.send_slots, spare = staging_of(settings, on_host=on_host)
        self._reserve, self._taken = transport.reserve, ExitStack()
        self.all: list[Path] = []
        self.profiles: list[PathProfile] = []
        self.pages: list[Region] = []
        self._chunk_bytes = HOST_CHUNK if on_host else self.slot_bytes
        where = device if transport.memory == device.type else HOST
        self._copier = copier_for(device, where)

        def allocate(count: int) -> _Memory:
            kind = DeviceSlots if count and where.type != "cpu" else HostSlots
            slots = kind(count, self.slot_bytes, device)
            self._taken.callback(slots.free)
            return slots

        self._device = device
        self._sending = allocate(0 if _proves_nothing(transport) else self.send_slots)
        self._receiving: dict[str, _Memory] = {}
        if transport.shared_slots and on_host and (count := min(self.send_slots, MOST_SLOTS)):
            self._add(shared_slots(count * self.slot_bytes), False, count, None)
        for path in transport.paths:
            exported = path.revocation is Revocation.WITH_WRITER
            unproven = path.revocation is Revocation.UNPROVEN
            if (exported or unproven) and not self.send_slots:
                continue
            count = self.send_slots + (0 if exported else spare)
            if unproven:
                self._add(path, False, count, 0)  # each inlet says where its slots are
                continue
            self._receiving[path.name] = slots = allocate(count)
            self._add(path, not exported and reaches_pages(transport, cache), count, slots.address)
        self._by_name = {each[0].name: each for each in zip(self.all, self.profiles, strict=True)}

    def check(self) -> None:
        """Open and close each shared path with no memory, so that start-up shows what is wrong.

        Memory is registered only once a peer needs it, and only for that direction. This blocks.
        """
        self._taken.enter_context(self._reserve())
        for path in self.all:
            if path.shared:
                path.open_inlet([]).close()

    def free(self) -> None:
        """Give back the slots and the transport's reserve, once every gateway has gone.

        This may block, and may be called again.
        """
        self._taken.close()

    def is_mapped(self, name: str) -> bool:
        return self._by_name[name][1].address is None

    def inlet(self, name: str, emit: Callable[[Event | Exception], None]) -> CopyThread[Inlet]:
        path, profile = self._by_name[name]
        return CopyThread(
            f"akv-{name}-receive",
            self._opener(path.open_inlet, name, self._receiving.get(name), profile.slots),
            lambda inlet: ReceiveEngine(
                inlet, self._copier, self._slots(inlet, profile.address), emit
            ),
            emit,
            crashed=emit,
            inline=profile.address is None,
        )

    def outlet(self, name: str, emit: Callable[[Event | Exception], None]) -> CopyThread[Outlet]:
        (path, profile), address = self._by_name[name], self._sending.address
        usual = self._chunk_bytes * (2 if profile.address is None else 1)
        gatherer = AdaptiveCopier(self._copier, min(usual, self.slot_bytes), self.slot_bytes)
        return CopyThread(
            f"akv-{name}-send",
            self._opener(path.open_outlet, name, self._sending, self.send_slots),
            lambda outlet: SendEngine(outlet, gatherer, self._slots(outlet, address), emit),
            emit,
            crashed=emit,
            inline=profile.address is None,
        )

    def _add(self, path: Path, pages: bool, slots: int, address: int | None) -> None:
        self.all.append(path)
        self.profiles.append(PathProfile(path.name, pages, slots, address))

    def _opener(
        self, open_with: Callable[[list[Region]], G], name: str, slots: _Memory | None, count: int
    ) -> Callable[[], G]:
        path, profile = self._by_name[name]
        if path.revocation is Revocation.UNPROVEN:
            return lambda: cast(
                "G", GatewayWithSlots(open_with, count * self.slot_bytes, self._device)
            )
        regions = list(self.pages) if profile.pages else []
        if slots is not None and slots.count:
            regions.append(Region(slots.address, slots.count * slots.slot_bytes))
        return partial(open_with, regions)

    def _slots(self, gateway: object, usual: int | None) -> Slots:
        own = gateway.slots_at if isinstance(gateway, GatewayWithSlots) else usual
        return Slots(own, self.slot_bytes)
