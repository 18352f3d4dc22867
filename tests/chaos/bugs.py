"""Bugs to plant in a worker's copy of akv, which show that the checks of prefixes can fail."""

import asyncio
from contextlib import contextmanager
from itertools import islice
from unittest import mock

import akv
from akv.prefix.fetch import FetchJob
from akv.prefix.job import StoreJob
from akv.prefix.memory.index import PageIndex
from akv.prefix.peers.remote import RemoteMemory
from akv.runtime.peers.memory_service import MemoryService
from tests.simulation.bugs import around

_waits = set()


def _replace(owner, name, method):
    """Unlike `setattr`, this raises if akv no longer has the method."""
    mock.patch.object(owner, name, method).start()


def _hasten(record):
    """Call the transfer's newest release callback at its outcome instead."""
    callback = record.release_callbacks.pop()
    _waits.add(wait := asyncio.create_task(record.when_ended.wait()))
    wait.add_done_callback(_waits.discard)
    wait.add_done_callback(lambda _: callback())


def evict_pinned_pages():
    def evict(self, count):
        for page, (group, name) in list(islice(self._order.items(), count)):
            self._on_evicted(group, self.remove(group, [name]))
            if self._pins[page]:
                self._free.append(page)

    _replace(PageIndex, "_evict", evict)


def unpin_at_the_outcome():
    @around(_replace, MemoryService, "_send")
    async def until_the_outcome(usual, self, *arguments):
        if started := await usual(self, *arguments):
            _hasten(next(reversed(self._transfers.records.values())))
        return started


def never_unpin():
    _replace(MemoryService, "_released", lambda *_: None)


def release_before_the_receive():
    @around(_replace, StoreJob, "accessing")
    @contextmanager
    def until_the_outcome(usual, self):
        def follow_less(record):
            follow(record)
            _hasten(record)

        with usual(self) as follow:
            yield follow_less


def report_every_token():
    _replace(FetchJob, "_achieved", lambda self, _: (self._target, None))


def fail_with_the_peer():
    @around(_replace, RemoteMemory, "failed")
    def and_raise(usual, self, cause, **options):
        usual(self, cause, **options)
        raise akv.PeerLostError(cause)


def give_up_on_a_peer():
    _replace(RemoteMemory, "_probe", lambda _: asyncio.sleep(0))
