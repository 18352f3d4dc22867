"""Workers whose only path is one that cannot prove a revocation."""

import os
from contextlib import asynccontextmanager
from dataclasses import replace

import akv_nixl
from akv_nixl import unproven
from tests.support import liars
from tests.support.forks import preload
from tests.support.remote import SHAPE, Remote, child_serving

preload(__name__)

_create = akv_nixl.create


def over_ucx(spec):
    """The code for other back ends, with UCX's TCP behind it, which every machine has."""
    if spec.options:
        raise ValueError("it has no options")
    transport = unproven.create(spec, "UCX")
    [path] = transport.paths
    openers = {name: _on_loopback(getattr(path, name)) for name in ("open_inlet", "open_outlet")}
    return transport._replace(paths=[replace(path, **openers)], shared_slots=False)


def _on_loopback(opener):
    """The factory must leave the environment alone, since collecting the tests calls it."""

    def open_gateway(regions):
        os.environ.update(UCX_TLS="^sm", UCX_NET_DEVICES="lo")
        return opener(regions)

    return open_gateway


def over_libfabric(spec):
    """Two workers on this host use it as if they were on two."""
    return _create(spec)._replace(shared_slots=False)


def with_late_writes(spec):
    """A writer that has been frozen stores to the receiver, even after its inlet has closed."""
    return liars.mapping(replace(spec, options={"revocation": "UNPROVEN"}))


class UnprovenRemote(Remote):
    async def start(self, factory, **options):
        akv_nixl.create = globals()[factory]
        return await super().start(**options)


@asynccontextmanager
async def unproven_remote(factory, shape=SHAPE, **options):
    """Yield a worker in a process of its own, whose transport is one of the three above."""
    async with child_serving(UnprovenRemote) as child:
        child.endpoint, child.pid = await child.call(
            "start", factory=factory.__name__, shape=shape, path="local", **options
        )
        yield child
