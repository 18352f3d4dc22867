"""The engine's KV tensors, as akv sees them."""

from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import torch
from msgspec.structs import replace

from akv.cache.buffers import Buffers, Layers, Shards
from akv.cache.elastic import ElasticMemory
from akv.cache.group import Group
from akv.cache.internals import CacheInternals
from akv.cache.layout import MAX_BUFFERS, MAX_GROUPS, MAX_NAME, GroupLayout, Layout
from akv.cache.leases import LeaseTable
from akv.cache.overlap import allocations, check_disjoint
from akv.cache.pages import label
from akv.cache.space import PageSpace
from akv.cache.views import View
from akv.errors import ConfigError, LayoutError
from akv.ticket import is_count


class Cache:
    """One rank's paged cache, in memory that the engine owns.

    Make one `Cache` for a set of tensors and share it: it is where leases are counted. Any number
    of runtimes may use it, from any threads and loops.

    Args:
        groups: One group, or several by name. The names are this rank's own: peers match buffers
            by layer and role, however each has grouped them.
        max_tokens: The longest request. A window of at least this is full attention.

    Attributes:
        groups: The groups by name. A lone one is named "".
        internals: What the rest of akv uses of the cache. It may change in any release.

    Raises:
        LayoutError: Buffers overlap, are given twice, or are on different devices.
    """

    def __init__(
        self, groups: Group | Mapping[str, Group], *, max_tokens: int | None = None
    ) -> None:
        if max_tokens is not None and not is_count(max_tokens):
            raise LayoutError(f"max_tokens must be an integer of at least 0, not {max_tokens!r}")
        self.groups = MappingProxyType(_named(groups))
        views = [view for group in self.groups.values() for view in group._views]
        _check_views(views)
        layouts = [_settled(name, group, max_tokens) for name, group in self.groups.items()]
        borders = tuple(start for start, _ in allocations(views))
        self._spaces: dict[str, PageSpace] = {}
        for layout, group in zip(layouts, self.groups.values(), strict=True):
            self._spaces[layout.name] = self._space_for(layout, group)
        homes = {id(v): name for name, group in self.groups.items() for v in group._views}
        by_space: dict[PageSpace, list[View]] = {space: [] for space in self._spaces.values()}
        for view in views:
            by_space[self._spaces[homes[id(view)]]].append(view)

        def take_turns(one: View, other: View) -> bool:
            names = homes[id(one)], homes[id(other)]
            return names[0] != names[1] and self._spaces[names[0]] is self._spaces[names[1]]

        check_disjoint(views, take_turns)
        leases = LeaseTable(list(self._spaces.values()))
        self.internals = CacheInternals(
            layout=Layout(tuple(layouts), borders),
            views=views,
            device=views[0].tensor.device,
            max_tokens=max_tokens,
            leases=leases,
            memory=ElasticMemory(by_space, leases),
        )

    @classmethod
    def from_tensors(
        cls, layers: Layers, axes: str, *, first_layer: int = 0, shards: Shards | None = None
    ) -> "Cache":
        """Describe a cache of full attention. The arguments are those of `Buffers`."""
        return cls(Group(Buffers(layers, axes, first_layer=first_layer, shards=shards)))

    @property
    def pages(self) -> int:
        """How many pages its one group has."""
        return self.groups[self._name(None)].pages

    @property
    def page_tokens(self) -> int | None:
        """How many tokens a page of its one group spans."""
        return self.groups[self._name(None)].page_tokens

    @property
    def page_bytes(self) -> int:
        """The size of a page of its one group, over all layers."""
        return self.groups[self._name(None)].page_bytes

    @property
    def device(self) -> torch.device:
        return self.internals.device

    @property
    def leased_pages(self) -> int:
        """How many pages a transfer may still touch."""
        return self.internals.leases.count()

    def domain_of(self, page: int, group: str | None = None) -> int:
        """Return the locality domain that is recorded for a page."""
        space = self._spaces[self._name(group)]
        if not is_count(page) or page >= space.size:
            raise ConfigError(f"there is no page {page!r}{space.label}")
        return int(space.domains[page])

    async def grow(
        self, pages: range, *, group: str | None = None, domain: int | None = None
    ) -> None:
        """Put memory behind reserved pages, and return once transfers and a pool can use them.

        On a host with several NUMA nodes, `domain` is the node to take it from. With none, the
        kernel chooses, and the pages count as domain 0. Each runtime on this cache rotates its
        connections. Cancelling the call does not stop the change.

        Raises:
            PageError: The range is not aligned, or some of it is mapped already.
            OSError: The kernel or the driver refused the memory. Nothing has changed.
            OverloadedError: No thread could be started. Nothing has changed.
        """
        await self.internals.memory.grow(self._spaces[self._name(group)], pages, domain)

    async def shrink(self, pages: range, *, group: str | None = None) -> None:
        """Give the memory behind pages back. Other pages keep their numbers.

        No new lease is given on them. It waits for those that there are, quarantine included, and
        for the work that is queued on the caller's CUDA stream. Cancelling that wait undoes the
        call. Then every runtime deregisters the memory.

        Raises:
            PageError: The range is not aligned or not mapped, or a pool has allocated some of it.
            MemoryHeldError: A runtime has closed with memory in doubt, and has it all registered.
            OverloadedError: No thread could be started. Nothing has changed.
        """
        await self.internals.memory.shrink(self._spaces[self._name(group)], pages)

    def _name(self, group: str | None) -> str:
        if group is None and len(self.groups) == 1:
            return next(iter(self.groups))
        if group is None or group not in self.groups:
            raise ConfigError(f"name one of the cache's groups, {list(self.groups)}: not {group!r}")
        return group

    def _space_for(self, layout: GroupLayout, group: Group) -> PageSpace:
        if group._shares is None:
            domains = np.zeros(group.pages, np.uint8) if group._domains is None else group._domains
            return PageSpace(label(layout), domains.copy(), usable=not group._views[0].reservation)
        owner = self._spaces.get(group._shares)
        if owner is None or owner.size != group.pages:
            raise LayoutError(
                f"group {layout.name!r} shares the pages of {group._shares!r}, which must be an "
                f"earlier group, with as many pages ({group.pages})"
            )
        return owner

    def __repr__(self) -> str:
        sizes = (
            f"{g.pages} pages{label(g)} of {g.page_bytes} bytes"
            for g in self.internals.layout.groups
        )
        return f"<akv.Cache of {', '.join(sizes)}, on {self.device}>"


def _named(groups: Group | Mapping[str, Group]) -> dict[str, Group]:
    if isinstance(groups, Group):
        return {"": groups}
    if not isinstance(groups, Mapping) or not 0 < len(groups) <= MAX_GROUPS:
        raise LayoutError(f"a cache is an akv.Group, or a mapping of 1 to {MAX_GROUPS} by name")
    for name, group in groups.items():
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
            raise LayoutError(f"a group's name must have 1 to {MAX_NAME} characters, not {name!r}")
        if not isinstance(group, Group):
            raise LayoutError(f"group {name!r} is a {type(group).__name__}, not an akv.Group")
    return dict(groups)


def _settled(name: str, group: Group, max_tokens: int | None) -> GroupLayout:
    layout = replace(group._layout, name=name)
    if layout.window and max_tokens is not None and layout.window >= max_tokens:
        return replace(layout, window=None, sinks=0)
    return layout


def _check_views(views: list[View]) -> None:
    if len(views) > MAX_BUFFERS:
        raise LayoutError(f"a cache may have at most {MAX_BUFFERS} buffers")
    for view in views:
        if view.tensor.device != views[0].tensor.device:
            raise LayoutError(
                f"{views[0]} is on {views[0].tensor.device} and {view} on {view.tensor.device}: "
                "a cache lives on one device"
            )
    name, count = Counter(map(str, views)).most_common(1)[0]
    if count > 1:
        raise LayoutError(
            f"{name} is given twice: each buffer needs its own layer number or role, "
            "and a drafter's layers continue its target's"
        )
