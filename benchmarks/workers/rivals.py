"""Other libraries that move KV caches, each used as well as we know how. Both use TCP."""

import importlib
import os
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed

from akv.cli.bench.side import BenchSide, until
from akv.cli.bench.workload import Workload

# The connection pool is off by default, and a longer batch than the queue holds is refused.
_MOONCAKE_SETTINGS = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_LOG_LEVEL": "ERROR",
}
_MOONCAKE_BATCH = 512
_GLOO_CHUNK_BYTES, _GLOO_CHUNKS = 4 << 20, 4
_GLOO_DIRECT_FROM = 128 << 10


class Mooncake:
    """The transfer engine with its peer-to-peer handshake, writing in batches as vLLM has it do."""

    def __init__(self, memory: torch.Tensor, sends: bool) -> None:
        self._address, self._sends = memory.data_ptr(), sends
        for name, value in _MOONCAKE_SETTINGS.items():
            os.environ.setdefault(name, value)
        self._engine = importlib.import_module("mooncake.engine").TransferEngine()
        _succeed("start", self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        _succeed("registration", self._engine.register_memory(self._address, memory.nbytes))
        self.metadata = [f"127.0.0.1:{self._engine.get_rpc_port()}", self._address]

    def connect(self, metadata: list[Any]) -> None:
        self._remote, self._remote_address = metadata

    def move(self, workload: Workload) -> None:
        size, sources, destinations = workload
        for start in range(0, len(sources) * self._sends, _MOONCAKE_BATCH):
            batch = slice(start, start + _MOONCAKE_BATCH)
            here = (self._address + sources[batch] * size).tolist()
            there = (self._remote_address + destinations[batch] * size).tolist()
            code = self._engine.batch_transfer_sync_write(
                self._remote, here, there, [size] * len(here)
            )
            _succeed("write", code)


class Gloo:
    """`isend` and `irecv` of gathered chunks, with the copies overlapping the messages.

    Fragments that are large enough to be messages themselves are not copied.
    """

    metadata = None

    def __init__(self, memory: torch.Tensor, sends: bool, folder: str) -> None:
        self._memory, self._sends, self._folder = memory.numpy(), sends, folder
        self._chunks = np.ones((_GLOO_CHUNKS, _GLOO_CHUNK_BYTES), np.uint8)

    def connect(self, metadata: None) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo",
            f"file://{self._folder}/gloo",  # a TCP store would listen on every address
            timedelta(seconds=60),
            world_size=2,
            rank=int(self._sends),
        )

    def move(self, workload: Workload) -> None:
        size = workload.fragment_bytes
        places = workload.sources if self._sends else workload.destinations
        rows = self._memory[: len(self._memory) // size * size].reshape(-1, size)
        if size >= _GLOO_DIRECT_FROM:
            for work in [self._post(rows[place]) for place in places]:
                work.wait()
            return
        step = _GLOO_CHUNK_BYTES // size
        parts = [places[start : start + step] for start in range(0, len(places), step)]
        chunks = [
            self._chunks[number % _GLOO_CHUNKS, : len(part) * size].reshape(-1, size)
            for number, part in enumerate(parts)
        ]
        works: list[Any] = []
        for number in range(len(parts) + _GLOO_CHUNKS):
            if (oldest := number - _GLOO_CHUNKS) >= 0:
                works[oldest].wait()
                if not self._sends:
                    rows[parts[oldest]] = chunks[oldest]
            if number < len(parts):
                if self._sends:
                    rows.take(parts[number], 0, chunks[number], "clip")  # "raise" copies twice
                works.append(self._post(chunks[number]))

    def _post(self, array: Any) -> Any:
        post = torch.distributed.isend if self._sends else torch.distributed.irecv
        return post(torch.from_numpy(array), int(not self._sends))


class RivalWorker(BenchSide):
    """Runs the rivals apart from akv, so that their threads count in none of akv's figures."""

    def __init__(self) -> None:
        super().__init__()
        self._rivals: dict[str, Mooncake | Gloo] = {}

    async def open_rival(self, name: str, folder: str) -> dict[str, Any]:
        try:
            self._rivals[name] = (
                Gloo(self._memory, self._sends, folder)
                if name == "gloo"
                else Mooncake(self._memory, self._sends)
            )
        except ImportError as error:
            return {"missing": str(error)}
        return {"metadata": self._rivals[name].metadata}

    async def connect_rival(self, name: str, metadata: Any) -> None:
        self._rivals[name].connect(metadata)

    async def run_rival(self, name: str, at: float) -> tuple[float, float]:
        """Start at the time `at`. Return the times of the start and of this side's end."""
        started = await until(at)
        self._rivals[name].move(self._workload)
        return started, time.monotonic()


def _succeed(what: str, code: int) -> None:
    if code:
        raise RuntimeError(f"Mooncake's {what} failed with {code}")
