"""Telling a router what each tier stores and removes."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from akv.log import log

Kind = Literal["stored", "removed"]
PageId = tuple[int, bytes]
"""A group's number, and a page's name."""

_MOST_REPORTED = 1 << 20  # pages of one store
_PAGE_DIGITS = 64  # of an entry's name; the rest are those of its slice


@dataclass(frozen=True)
class StoreEvent:
    """Some pages that a tier has stored or removed.

    Attributes:
        kind: "stored" or "removed".
        store: The tier's name, as in `Statistics.stores`.
        group: The name of the cache's group, which is "" if it has only one.
        names: The pages' names, as `Prompt.page_names` gives them.
    """

    kind: Kind
    store: str
    group: str
    names: tuple[bytes, ...]


Watcher = Callable[[StoreEvent], object]


class EventFeed:
    """Passes events to the callbacks that watch. It keeps none, so nothing can pile up.

    Args:
        groups: The names of the cache's groups.
    """

    def __init__(self, groups: Sequence[str] = ()) -> None:
        self._groups = groups
        self.watchers: dict[object, Watcher] = {}

    def emit(
        self, kind: Kind, store: str, group: int, names: Sequence[bytes], to: Watcher | None = None
    ) -> None:
        if not (names and self.watchers):
            return
        event = StoreEvent(kind, store, self._groups[group], tuple(names))
        for watcher in list(self.watchers.values()) if to is None else [to]:
            try:
                watcher(event)
            except Exception as error:  # a faulty callback must not stop a copy or a release
                log("error", "watcher_failed", cause=repr(error))


class ReportedPages:
    """The pages of one shared store that have been reported as stored, by their entries' names.

    A store knows only the names of entries, and a page's name cannot be worked out from those.
    When there are too many to remember, the oldest are reported as removed.
    """

    def __init__(self, emit: Callable[[Kind, int, list[bytes]], None]) -> None:
        self._emit = emit
        self._pages = OrderedDict[str, PageId]()
        self._reported: set[PageId] = set()  # a page has several entries if its buffers differ

    def by_group(self) -> dict[int, list[bytes]]:
        return _by_group(self._reported)

    def add(self, entries: Iterable[tuple[str, PageId]]) -> None:
        new = []
        for name, page in entries:
            self._pages[name[:_PAGE_DIGITS]] = page
            self._pages.move_to_end(name[:_PAGE_DIGITS])
            if page not in self._reported:
                self._reported.add(page)
                new.append(page)
        self._tell("stored", new)
        self._forget(
            [self._pages.popitem(last=False)[1] for _ in range(len(self._pages) - _MOST_REPORTED)]
        )

    def drop(self, names: Iterable[str]) -> None:
        self._forget(filter(None, (self._pages.pop(name[:_PAGE_DIGITS], None) for name in names)))

    def _forget(self, pages: Iterable[PageId]) -> None:
        gone = [page for page in dict.fromkeys(pages) if page in self._reported]
        self._reported.difference_update(gone)
        self._tell("removed", gone)

    def _tell(self, kind: Kind, pages: Iterable[PageId]) -> None:
        for group, names in _by_group(pages).items():
            self._emit(kind, group, names)


def _by_group(pages: Iterable[PageId]) -> dict[int, list[bytes]]:
    groups: dict[int, list[bytes]] = {}
    for group, name in pages:
        groups.setdefault(group, []).append(name)
    return groups
