"""A process of the `ceiling` part, in which the copies and the link take no time.

Its runtime is the real one, on the NIXL transport, with a GPU's slots and chunks. Only two things
are left out: the copier copies nothing, and a write that has been prepared is never posted.
"""

import asyncio
from typing import Any
from unittest import mock

import torch

import akv
from akv.cli.children import serve
from akv.copy.copier import Packing
from akv.runtime.peers import paths
from akv.settings import staging_of
from akv_nixl.agent import Agent
from benchmarks.workers.requests import RequestWorker

_GPU = staging_of(akv.Settings(), on_host=False)
_SETTINGS = akv.Settings(
    slot_bytes=_GPU.slot_bytes,
    staging_bytes=2 * _GPU.working * _GPU.slot_bytes,
    spare_bytes=_GPU.spare * _GPU.slot_bytes,
)


def _done(agent: Agent, handle: int) -> bool:
    return True


class _CountingCopier:
    """Stands in for the copier, and only notes the size of each chunk."""

    def __init__(self) -> None:
        self.chunks: list[int] = []

    def gather(self, packing: Packing) -> None:
        self.chunks.append(sum(block.size for block, _ in packing))

    scatter = gather


class CeilingWorker(RequestWorker):
    def __init__(self) -> None:
        super().__init__()
        self._copier = _CountingCopier()

    async def stop_posting(self) -> None:
        """From now on each write is done at once. First contact must be over."""
        self._exits.enter_context(mock.patch.object(Agent, "post", _done))
        self._copier.chunks.clear()

    async def chunks(self) -> list[int]:
        """Return the sizes of the chunks that were staged since the last call."""
        chunks, self._copier.chunks = self._copier.chunks, []
        return chunks

    def _allocate(self, pool_bytes: int) -> torch.Tensor:
        return torch.empty(pool_bytes, dtype=torch.uint8)  # never touched, so never resident

    async def _enter(self, cache: akv.Cache, **options: Any) -> akv.Runtime:
        self._exits.enter_context(
            mock.patch.multiple(
                paths, copier_for=lambda *_: self._copier, HOST_CHUNK=_GPU.slot_bytes
            )
        )
        return await super()._enter(cache, settings=_SETTINGS, **options)


if __name__ == "__main__":
    asyncio.run(serve(CeilingWorker()))
