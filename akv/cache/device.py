"""Working beside an engine on its device: events, side streams and pinned memory.

Everything here also accepts the host as its device, so callers need no separate code for it.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import anyio
import numpy as np
import torch

from akv.cache.layout import Ints
from akv.cache.retries import persist

HOST = torch.device("cpu")
DEVICE_TYPES = ("cpu", "cuda")

_WAITERS = weakref.WeakValueDictionary[Hashable, anyio.CapacityLimiter]()
_POLL = 0.005
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class StreamMark(NamedTuple):
    """A CUDA event that fires when the work queued before it on a stream has ended.

    If `fired` or `wait` raises, that work may still be running.
    """

    stream: Hashable
    fired: Callable[[], bool]
    wait: Callable[[], None]  # blocks


@contextmanager
def beside_captures() -> Iterator[None]:
    """Keep this thread's CUDA calls from spoiling a graph that another thread is capturing.

    By default, a capture fails if any thread of the process so much as queries an event.
    """
    if torch.version.cuda is None:  # a build for AMD calls its devices "cuda" too
        yield
        return
    exchange, mode = _driver().cuThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@cache
def _driver() -> ctypes.PyDLL:
    """Return the CUDA driver, for calls so short that they keep the GIL."""
    return ctypes.PyDLL("libcuda.so.1")


def mark(device: torch.device) -> StreamMark | None:
    """Record an event after the work that the caller has queued. The host needs none."""
    if device.type == "cpu":
        return None
    stream = torch.cuda.current_stream(device)
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return StreamMark(stream, beside_captures()(event.query), beside_captures()(event.synchronize))


async def wait_for(marked: StreamMark | None) -> None:
    """Return once the work before a `mark` has ended, without blocking the loop.

    Each stream gets one waiting thread. That is enough because a stream's events fire in order, and
    it means that no stream waits behind another. While no thread can be started, the event is
    polled.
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


@contextmanager
def completed_on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Queue the body's work on `stream`, and return or raise only once that work has ended.

    The calling thread sleeps meanwhile, so it must not be the loop's thread.
    """
    with torch.inference_mode():
        if stream is None:
            yield
            return
        # Without the outer guard, leaving the inner one would open a context on device 0.
        with beside_captures(), torch.cuda.device(stream.device), torch.cuda.stream(stream):
            over = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            # The first record creates the event. That can fail, so it comes before any work.
            over.record(stream)

            def wait() -> None:
                over.record(stream)
                over.synchronize()

            try:
                yield
            finally:  # a failed call does not show that the work has ended, so it is made again
                persist(wait, "device_wait_failed")


class SideStreams(threading.local):
    """A CUDA stream for each copying thread, so that no copy waits for another or the engine."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None

    @contextmanager
    def completed(self) -> Iterator[None]:
        """Use this thread's stream as `completed_on` does."""
        if self._stream is None and self._device.type == "cuda":
            # Torch takes streams from one small pool for each priority. Engines use the default
            # priority, so a stream of high priority is never one of theirs.
            self._stream = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        with completed_on(self._stream):
            yield


def host_memory(size: int, device: torch.device) -> torch.Tensor:
    """Allocate host memory, pinned if `device` is a GPU so that it can use DMA. This may block."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(size, np.uint8))  # NumPy asks for huge pages
    # Without the device's guard, pinning would open a context on device 0.
    with beside_captures(), torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def may_span_allocations(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether any of these tensors is on a GPU and may span several driver allocations."""
    if not (addresses := [tensor.data_ptr() for tensor in tensors if tensor.is_cuda]):
        return False
    if torch.cuda.get_allocator_backend() != "native":  # other allocators do not tell
        return True
    return any(
        0 <= address - segment["address"] < segment["total_size"]
        for segment in torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        if segment["is_expandable"]
        for address in addresses
    )


def upload(numbers: Ints, device: torch.device) -> torch.Tensor:
    """Queue a copy to `device`. It goes through pinned memory, or it could wait for the stream."""
    if device.type == "cpu":
        return torch.from_numpy(numbers)
    pinned = torch.empty(numbers.shape, dtype=torch.int64, device="cpu", pin_memory=True)
    # Torch would copy many numbers with OpenMP, which ends the process if it cannot start a thread.
    np.copyto(pinned.numpy(), numbers)
    return pinned.to(device, non_blocking=True)


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """View a range of addresses that the caller keeps allocated. Parts of it may be unmapped."""
    # This call is private to torch, and there is no public equivalent. `frombuffer` takes only host
    # memory. DLPack and the CUDA array interface may ask the driver about the address, which need
    # not be mapped.
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)  # noqa: SLF001
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))
