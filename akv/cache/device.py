"""Working beside an engine on its device: events, side streams, pinned memory and indexed copies.

On the host each of these does the plain thing, so that their callers have one path.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
import numpy as np
import torch

from akv.cache.layout import Ints

HOST = torch.device("cpu")
DEVICE_TYPES = ("cpu", "cuda")
DEVICE_POLL = 0.0005

# Integers only: with deterministic algorithms on, torch scatters by arithmetic, which alters NaNs.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def mark(device: torch.device) -> Callable[[], bool] | None:
    """Return a test of whether the work that the caller has queued on `device` is over."""
    if device.type == "cpu":
        return None
    event: torch.Event = torch.cuda.current_stream(device).record_event()
    return event.query


async def wait_for(fired: Callable[[], bool] | None) -> None:
    """Return once the work before a `mark` is over."""
    while fired is not None and not fired():  # noqa: ASYNC110 (nothing signals it)
        await anyio.sleep(DEVICE_POLL)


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
                over.record(stream)
                over.synchronize()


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


def upload(numbers: Ints, device: torch.device) -> torch.Tensor:
    """Queue a copy to `device`. From pageable memory, it could wait for the stream."""
    tensor = torch.from_numpy(numbers)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """View addresses that somebody else owns. Not all of them need have memory behind them."""
    # The public ways, DLPack and the CUDA array interface, may ask the driver about the address.
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))


def copy_fragments(starts: Ints, width: int, packed: torch.Tensor, *, gather: bool) -> None:
    """Queue a copy between the bytes `packed` and fragments at the addresses `starts` beside them.

    It is one indexing kernel, however many tensors the fragments lie in. That sees all from the
    first to the last as rows of the greatest size that tiles them, and touches only theirs.
    """
    first = int(starts.min())
    offsets = starts - first
    row = math.gcd(width, int(np.gcd.reduce(offsets)))
    word = math.gcd(max(_WORDS), row, first, packed.data_ptr(), packed.storage_offset())
    paged, packed = (
        each.view(_WORDS[word]).view(-1, row // word)
        for each in (bytes_at(first, int(offsets.max()) + width, packed.device), packed)
    )
    rows = upload(offsets // row, packed.device)
    if width > row:
        rows = (rows[:, None] + torch.arange(width // row, device=packed.device)).view(-1)
    if gather:
        torch.index_select(paged, 0, rows, out=packed)
    else:
        paged.index_copy_(0, rows, packed)
