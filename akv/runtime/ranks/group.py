"""The process group of an engine's ranks, and exchanging messages over it."""

import asyncio
import weakref
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

import msgspec
import torch
import torch.distributed as dist

from akv.copy.executor import DaemonExecutor
from akv.errors import ClosedError, ConfigError, PeerLostError
from akv.ticket import is_count

_T = TypeVar("_T")


class Ranks:
    """The processes of one engine, each of which runs a `Runtime` with its own part of the cache.

    Their runtimes start together or not at all. To a sender they are one receiver.

    Args:
        group: A process group that carries host tensors, such as one from
            `new_group(backend="gloo")`. akv calls it from a thread, so nothing else may use it
            meanwhile. Its timeout bounds every wait for another rank. The default is the world.
        replica: Under attention-data parallelism, which replica this rank is of. Ranks with one
            number serve the same requests, and have the whole cache between them.

    Raises:
        ConfigError: This process is not in such a group.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None, *, replica: int = 0) -> None:
        if not dist.is_initialized():
            raise ConfigError("call torch.distributed.init_process_group before akv.Ranks")
        if not isinstance(group, dist.ProcessGroup | None):
            raise ConfigError(f"expected a process group that has this process, not {group!r}")
        if "cpu:" not in (backends := dist.get_backend_config(group)):
            raise ConfigError(f"the group must carry host tensors, as gloo does: it has {backends}")
        if not is_count(replica):
            raise ConfigError(f"replica must be an integer of at least 0, not {replica!r}")
        self.internals = RankExchange(group, int(replica))  # not part of the public API


class RankExchange:
    """Gathers one message from every rank, on a thread, so that the loop never blocks."""

    def __init__(self, group: "dist.ProcessGroup | None", replica: int) -> None:
        self._group, self.replica = group, replica
        self.rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        # One thread makes every call in turn. It stays, since a rank that could not start another
        # would miss a turn. It is a daemon, or a process could not exit before the group's timeout.
        self._thread = DaemonExecutor(1, "akv-ranks")
        weakref.finalize(self, self._thread.shutdown)

    async def gather(self, own: _T, kind: type[_T], *, binding: bool = False) -> list[_T]:
        """Return every rank's message. With `binding`, all fail if one has stopped waiting."""
        data, call = msgspec.msgpack.encode(own), Future[list[bytes]]()

        def run() -> None:
            with suppress(InvalidStateError):
                try:
                    said = self._exchange(data)
                    if binding and b"-" in (here := self._exchange(b"-" if call.done() else b"+")):
                        raise ClosedError(
                            f"rank {here.index(b'-')} did not start: it was cancelled"
                        )
                    call.set_result(said)
                except Exception as error:
                    call.set_exception(error)

        self._thread.submit(run)  # a call whose caller is cancelled still has its turn
        try:
            said = await asyncio.wrap_future(call)
        except RuntimeError as error:
            raise PeerLostError(f"a rank of this engine has gone, or is late: {error}") from error
        return [msgspec.msgpack.decode(data, type=kind) for data in said]

    def _exchange(self, data: bytes) -> list[bytes]:
        """Gather bytes. `all_gather_object` would do, but it unpickles data from the network."""
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)], device="cpu"))]
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        parts = zip(self._all_gather(padded), sizes, strict=True)
        return [part[:size].numpy().tobytes() for part, size in parts]

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(self._size)]
        dist.all_gather(parts, own, self._group)
        return parts
