"""vLLM's own offloading connector, with a CPU in place of the device that it copies with.

The connector plans each transfer as a list of ranges, and gives the list to the device. Here one
call into C does that: `memcpy`, without the GIL, on both cores unless the transfer is small.
"""

import ctypes
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

__all__ = ["OffloadingConnector"]


class HostRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu, **_):
        return HostEngine(device_to_cpu)


class HostEngine(CopyEngine):
    """One direction's transfers, which run in order on one thread."""

    def __init__(self, device_to_cpu):
        self.device_to_cpu, self.queue = device_to_cpu, ThreadPoolExecutor(1)
        with tempfile.TemporaryDirectory() as folder:
            library, source = Path(folder, "copy.so"), Path(__file__).with_name("copy.c")
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
            self.copy = ctypes.CDLL(library).copy
        self.copy.argtypes = [*[np.ctypeslib.ndpointer()] * 3, ctypes.c_size_t]

    def new_stream(self):
        return HostStream(self)

    def new_batch(self, num_ops):
        return CopyBatch(*(np.empty(num_ops, kind) for kind in (np.uint64, np.uint64, np.int64)))


class HostStream(CopyStream):
    def __init__(self, engine):
        self._engine, self._copying = engine, None

    def submit(self, batch, num_ops):
        ranges = batch.dst_ptrs, batch.src_ptrs, batch.sizes, num_ops
        self._copying = self._engine.queue.submit(self._engine.copy, *ranges)

    def done(self):
        return self._copying.done()

    def synchronize(self):
        self._copying.result()

    make_compute_wait = abort = synchronize

    def wait_for_compute(self):
        """A CPU has no queued work."""

    def wait_for(self, previous):
        """The engine's thread keeps the order."""

    def elapsed_seconds(self):
        return None


DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, "HostRuntime")
