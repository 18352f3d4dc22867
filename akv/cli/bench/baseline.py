"""Bare NIXL, used well: descriptors from arrays, no progress thread, and both sides spinning."""

import secrets
import time

import numpy as np
import torch

from akv.cli.bench.workload import ENGINE_CONFIG, Pool, Workload
from akv_nixl.library import bindings

_GIVE_UP_AFTER = 60.0


class BareNixl:
    def __init__(self, pool: Pool | torch.Tensor, link: str, *, loopback: bool = True) -> None:
        pool = torch.as_tensor(pool)
        self._nixl = nixl = bindings()
        config = nixl.nixlAgentConfig()
        config.useProgThread = False
        self._agent = nixl.nixlAgent(f"bare-{link}-{secrets.token_hex(4)}", config)
        ucx = ",".join(filter(None, ["NET_DEVICES=lo" * loopback, ENGINE_CONFIG[link]]))
        self._agent.createBackend("UCX", {"engine_config": ucx})
        self._pool, self.address, self._device = pool, pool.data_ptr(), pool.device.index or 0
        self._segment = nixl.VRAM_SEG if pool.is_cuda else nixl.DRAM_SEG
        region = self.address, pool.nbytes, self._device, ""
        self._agent.registerMem(nixl.nixlRegDList(self._segment, [region]))
        self.metadata: bytes = self._agent.getLocalMD()

    def connect(self, metadata: bytes, address: int) -> None:
        self._remote, self._remote_address = self._agent.loadRemoteMD(metadata).decode(), address

    def write(self, workload: Workload) -> float:
        """Return the seconds from descriptor building to DONE."""
        nixl, agent, size = self._nixl, self._agent, workload.fragment_bytes
        started = time.monotonic()
        lists = []
        for base, places in zip((self.address, self._remote_address), workload[1:], strict=True):
            table = np.empty((len(places), 3), np.uint64)
            table[:, 0], table[:, 1], table[:, 2] = base + places * size, size, self._device
            lists.append(nixl.nixlXferDList(self._segment, table))
        handle = agent.createXferReq(nixl.NIXL_WRITE, *lists, self._remote)
        status = agent.postXferReq(handle)
        while status != nixl.NIXL_SUCCESS:
            _check_patience(started)
            status = agent.getXferStatus(handle)
        elapsed = time.monotonic() - started
        agent.releaseXferReq(handle)
        return elapsed

    def dismiss(self) -> None:
        self._agent.genNotif(self._remote, "done")

    def serve(self) -> None:
        """Drive progress until the writer calls `dismiss`."""
        started = time.monotonic()
        while not self._agent.getNotifs({}):
            _check_patience(started)


def _check_patience(started: float) -> None:
    if time.monotonic() - started > _GIVE_UP_AFTER:
        raise TimeoutError(f"a bare NIXL write took more than {_GIVE_UP_AFTER:g} s")
