"""The engine's KV tensors, as akv sees them."""

from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import torch
from msgspec.structs import replace

from akv.cache.buffers import Buffers, Layers, Shards
from akv.cache.elastic import ElasticMemory
from akv.cache.group import Group, GroupInternals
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

    Make one `Cache` for a set of tensors and share it, because the cache is where leases are
    counted. Any number of runtimes may use it, from any threads and loops.

    Args:
        groups: One group, or several by name. The names are this rank's own: peers match buffers
            by layer and role, however each has grouped them.
        max_tokens: The longest request. A window of at least this is full attention.
        lookahead: How many later tokens the cache of a position depends on. That is 1 with an EAGLE
            or MTP drafter. A store then serves a page only if those tokens match too. The default
            comes from the scope's `speculation`, and from optional buffers.

    Attributes:
        groups: The groups by name. A lone one is named "".
        internals: What the rest of akv uses of the cache. It may change in any release.

    Raises:
        LayoutError: Buffers overlap, are given twice, or are on different devices.
    """

    def __init__(
        self,
        groups: Group | Mapping[str, Group],
        *,
        max_tokens: int | None = None,
        lookahead: int | None = None,
    ) -> None:
        for name, count in ("max_tokens", max_tokens), ("lookahead", lookahead):
            if count is not None and not is_count(count):
                raise LayoutError(f"{name} must be an integer of at least 0, not {count!r}")
        self.groups = MappingProxyType(_named(groups))
        views = [view for group in self.groups.values() for view in group.internals.views]
        _check_views(views)
        layouts = [_layout_of(name, group, max_tokens) for name, group in self.groups.items()]
        borders = tuple(start for start, _ in allocations(views))
        spaces: dict[str, PageSpace] = {}
        for layout, group in zip(layouts, self.groups.values(), strict=True):
            spaces[layout.name] = _space_for(layout, group.internals, spaces)
        group_of = {id(v): name for name, each in self.groups.items() for v in each.internals.views}
        by_space: dict[PageSpace, list[View]] = {space: [] for space in spaces.values()}
        for view in views:
            by_space[spaces[group_of[id(view)]]].append(view)

        def share_pages(one: View, other: View) -> bool:
            names = group_of[id(one)], group_of[id(other)]
            return names[0] != names[1] and spaces[names[0]] is spaces[names[1]]

        check_disjoint(views, share_pages)
        leases = LeaseTable(list(spaces.values()))
        self.internals = CacheInternals(
            layout=Layout(tuple(layouts), borders),
            views=views,
            device=views[0].tensor.device,
            max_tokens=max_tokens,
            lookahead=None if lookahead is None else int(lookahead),
            spaces=spaces,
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
        """How many pages the cache has. It must have only one group."""
        return self.groups[self.internals.group_name(None)].pages

    @property
    def page_tokens(self) -> int | None:
        """How many tokens a page spans. The cache must have only one group."""
        return self.groups[self.internals.group_name(None)].page_tokens

    @property
    def page_bytes(self) -> int:
        """The size of a page over all layers. The cache must have only one group."""
        return self.groups[self.internals.group_name(None)].page_bytes

    @property
    def device(self) -> torch.device:
        return self.internals.device

    @property
    def leased_pages(self) -> int:
        """How many pages a transfer may still touch."""
        return self.internals.leases.count()

    def domain_of(self, page: int, group: str | None = None) -> int:
        """Return the locality domain that is recorded for a page."""
        space = self.internals.space_of(group)
        if not is_count(page) or page >= space.size:
            raise ConfigError(f"there is no page {page!r}{space.label}")
        return int(space.domains[page])

    async def grow(
        self, pages: range, *, group: str | None = None, domain: int | None = None
    ) -> None:
        """Put memory behind reserved pages, and return once transfers and a pool can use them.

        On a host with several NUMA nodes, `domain` is the node to take the memory from. Without it
        the kernel chooses, and the pages count as domain 0. Each runtime on this cache rotates its
        connections. Cancelling the call does not stop the change.

        Raises:
            PageError: The range is not aligned, or some of it is mapped already.
            OSError: The kernel or the driver refused the memory. Nothing has changed.
            OverloadedError: No thread could be started. Nothing has changed.
        """
        await self.internals.memory.grow(self.internals.space_of(group), pages, domain)

    async def shrink(self, pages: range, *, group: str | None = None) -> None:
        """Give back the memory behind some pages. Other pages keep their numbers.

        From now on the pages cannot be leased. The call waits for their existing leases, including
        those in quarantine, and for the work that is queued on the caller's CUDA stream. Cancelling
        that wait undoes the call. After the wait, every runtime deregisters the memory.

        Raises:
            PageError: The range is not aligned or not mapped, or a pool has allocated some of it.
            MemoryHeldError: A runtime has closed with memory in doubt, and has it all registered.
            OverloadedError: No thread could be started. Nothing has changed.
        """
        await self.internals.memory.shrink(self.internals.space_of(group), pages)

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


def _layout_of(name: str, group: Group, max_tokens: int | None) -> GroupLayout:
    """Name a group's layout, and drop a window that no request is long enough to exceed."""
    layout = replace(group.internals.layout, name=name)
    if layout.window and max_tokens is not None and layout.window >= max_tokens:
        return replace(layout, window=None, sinks=0)
    return layout


def _space_for(
    layout: GroupLayout, group: GroupInternals, earlier: Mapping[str, PageSpace]
) -> PageSpace:
    """Make a group's page space, or find that of the earlier group whose pages it shares."""
    if group.shares is None:
        domains = np.zeros(layout.pages, np.uint8) if group.domains is None else group.domains
        return PageSpace(label(layout), domains.copy(), usable=not group.views[0].reservation)
    owner = earlier.get(group.shares)
    if owner is None or owner.size != layout.pages:
        raise LayoutError(
            f"group {layout.name!r} shares the pages of {group.shares!r}, which must be an "
            f"earlier group, with as many pages ({layout.pages})"
        )
    return owner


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
