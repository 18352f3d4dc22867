"""Bugs to plant in a worker's copy of akv, which show that the checks of prefixes can fail."""

import asyncio
from contextlib import contextmanager
from functools import partial
from itertools import islice

import akv
from akv.prefix.fetch import FetchJob
from akv.prefix.job import StoreJob
from akv.prefix.memory.index import PageIndex
from akv.prefix.peers.remote import RemoteMemory
from tests.simulation.bugs import around

_waits = set()


def _at_outcome(record, callback):
    _waits.add(wait := asyncio.create_task(record.when_ended.wait()))
    wait.add_done_callback(_waits.discard)
    wait.add_done_callback(lambda _: callback())


def evict_pinned_pages():
    def evict(self, count):
        for page, (group, name) in list(islice(self._order.items(), count)):
            self._on_evicted(group, self.remove(group, [name]))
            if self._pins[page]:
                self._free.append(page)

    PageIndex._evict = evict


def unpin_at_the_outcome():
    akv.Transfer.on_release = lambda send, unpin: _at_outcome(send.internals, partial(unpin, send))


def never_unpin():
    akv.Transfer.on_release = lambda *_: None


def release_before_the_receive():
    @around(setattr, StoreJob, "accessing")
    @contextmanager
    def until_the_outcome(usual, self):
        def follow_less(record):
            follow(record)
            _at_outcome(record, record.release_callbacks.pop())

        with usual(self) as follow:
            yield follow_less


def report_every_token():
    FetchJob._achieved = lambda self, _: (self._target, None)


def fail_with_the_peer():
    @around(setattr, RemoteMemory, "failed")
    def and_raise(usual, self, cause, **options):
        usual(self, cause, **options)
        raise akv.PeerLostError(cause)


def give_up_on_a_peer():
    RemoteMemory.serves = lambda self: not self._silent
