"""Working beside an engine on its device: events, side streams and pinned memory.

On the host each of these does the plain thing, so that their callers have one path.
"""

import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import anyio
import numpy as np
import torch

from akv.cache.layout import Ints
from akv.log import log
from akv.pauses import pauses

HOST = torch.device("cpu")
DEVICE_TYPES = ("cpu", "cuda")

_WAITERS = weakref.WeakValueDictionary[Hashable, anyio.CapacityLimiter]()
_POLL = 0.005


class StreamMark(NamedTuple):
    """An event behind some work on a stream. If a call raises, that work may not be over."""

    stream: Hashable
    fired: Callable[[], bool]
    wait: Callable[[], None]  # blocks


def mark(device: torch.device) -> StreamMark | None:
    """Mark the work that the caller has queued on `device`."""
    if device.type == "cpu":
        return None
    stream = torch.cuda.current_stream(device)
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return StreamMark(stream, event.query, event.synchronize)


async def wait_for(marked: StreamMark | None) -> None:
    """Return once the work before a `mark` is over.

    One thread waits for each stream, whose events fire in order. So none waits behind another's.
    While no thread can be started, the event is polled.
    """
    if marked is None:
        return
    began = False

    def wait() -> None:
        nonlocal began
        began = True
        marked.wait()

    while not (began or marked.fired()):
        key = threading.get_ident(), marked.stream  # a limiter belongs to one loop
        waiter = _WAITERS.setdefault(key, anyio.CapacityLimiter(1))
        try:
            await anyio.to_thread.run_sync(wait, abandon_on_cancel=True, limiter=waiter)
        except (RuntimeError, MemoryError):
            if began:
                raise
            await anyio.sleep(_POLL)


def until_over(record: Callable[[], None], wait: Callable[[], None]) -> None:
    """Return once an event has been recorded and waited for, however many tries that takes.

    A call that fails proves nothing about the work before it, whose memory must stay held.
    """
    for pause in pauses():
        try:
            record()
            wait()
        except Exception as error:
            log("error", "device_wait_failed", cause=f"{type(error).__name__}: {error}")
            time.sleep(pause)
        else:
            return


@contextmanager
def completed_on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Queue the body's work on `stream`. Return or raise only once that work is over.

    The calling thread sleeps meanwhile, so it must not be the loop's.
    """
    with torch.inference_mode():
        if stream is None:
            yield
            return
        # Without the outer guard, leaving the inner one would open a context on device 0.
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            over = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            over.record(stream)  # creates it, which could fail, before there is work to wait for
            try:
                yield
            finally:
                until_over(lambda: over.record(stream), over.synchronize)


class SideStreams(threading.local):
    """A stream for each thread that copies, so that none waits for another, or for the engine."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None

    @contextmanager
    def completed(self) -> Iterator[None]:
        """See `completed_on`."""
        if self._stream is None and self._device.type == "cuda":
            # Torch deals streams out of one small pool for each priority. Engines use the other.
            self._stream = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        with completed_on(self._stream):
            yield


def host_memory(size: int, device: torch.device) -> torch.Tensor:
    """Allocate host bytes that `device` can copy to and from by itself. This may block."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(size, np.uint8))  # NumPy asks for huge pages
    with torch.cuda.device(device):  # or pinning would open a context on device 0
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def may_span_allocations(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether one of these tensors on a GPU may lie in several of the driver's allocations."""
    if not (addresses := [tensor.data_ptr() for tensor in tensors if tensor.is_cuda]):
        return False
    if torch.cuda.get_allocator_backend() != "native":  # no other says where its memory is from
        return True
    return any(
        0 <= address - segment["address"] < segment["total_size"]
        for segment in torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        if segment["is_expandable"]
        for address in addresses
    )


def upload(numbers: Ints, device: torch.device) -> torch.Tensor:
    """Queue a copy to `device`. From pageable memory, it could wait for the stream."""
    if device.type == "cpu":
        return torch.from_numpy(numbers)
    pinned = torch.empty(numbers.shape, dtype=torch.int64, device="cpu", pin_memory=True)
    # Torch would copy many numbers with OpenMP, which ends the process if it cannot start a thread.
    np.copyto(pinned.numpy(), numbers)
    return pinned.to(device, non_blocking=True)


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """View addresses that somebody else owns. Not all of them need have memory behind them."""
    # The public ways, DLPack and the CUDA array interface, may ask the driver about the address.
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))
