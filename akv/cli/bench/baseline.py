"""Bare NIXL, used well: descriptors from arrays, no progress thread, and both sides spinning."""

import secrets
import time

import numpy as np
import torch

from akv.cli.bench.workload import ENGINE_CONFIG, Pool, Workload
from akv_nixl.library import bindings


class BareNixl:
    """One NIXL agent with its pool registered, and nothing of akv.

    Args:
        backend: The arguments of `createBackend`, in place of those that `link` stands for.
        patience: The seconds after which a write is given up.
    """

    def __init__(
        self,
        pool: Pool | torch.Tensor,
        link: str,
        *,
        loopback: bool = True,
        backend: tuple[str, dict[str, str]] | None = None,
        patience: float = 60.0,
    ) -> None:
        pool, self._patience = torch.as_tensor(pool), patience
        self._nixl = nixl = bindings()
        config = nixl.nixlAgentConfig()
        config.useProgThread = False
        self._agent = nixl.nixlAgent(f"bare-{link}-{secrets.token_hex(4)}", config)
        if backend is None:
            ucx = ",".join(filter(None, ["NET_DEVICES=lo" * loopback, ENGINE_CONFIG[link]]))
            backend = "UCX", {"engine_config": ucx}
        self._agent.createBackend(*backend)
        self._pool, self.address = pool, pool.data_ptr()
        self.gpu = self._remote_gpu = pool.device.index if pool.is_cuda else None
        region = self.address, pool.nbytes, self.gpu or 0, ""
        self._agent.registerMem(nixl.nixlRegDList(self._segment(self.gpu), [region]))
        self.metadata: bytes = self._agent.getLocalMD()

    def connect(self, metadata: bytes, address: int) -> None:
        self._remote, self._remote_address = self._agent.loadRemoteMD(metadata).decode(), address

    def aim_at(self, gpu: int | None) -> None:
        """Say where the receiver's pool is, if that is not the same device as this one's."""
        self._remote_gpu = gpu

    def write(self, workload: Workload, notification: str = "") -> float:
        """Return the seconds from descriptor building to DONE."""
        nixl, agent, size = self._nixl, self._agent, workload.fragment_bytes
        started = time.monotonic()
        lists = []
        pools = (self.address, self.gpu), (self._remote_address, self._remote_gpu)
        for (base, gpu), places in zip(pools, workload[1:], strict=True):
            table = np.empty((len(places), 3), np.uint64)
            table[:, 0], table[:, 1], table[:, 2] = base + places * size, size, gpu or 0
            lists.append(nixl.nixlXferDList(self._segment(gpu), table))
        handle = agent.createXferReq(nixl.NIXL_WRITE, *lists, self._remote, notification)
        status = agent.postXferReq(handle)
        while status != nixl.NIXL_SUCCESS:
            self._check_patience(started)
            status = agent.getXferStatus(handle)
        elapsed = time.monotonic() - started
        agent.releaseXferReq(handle)
        return elapsed

    def dismiss(self) -> None:
        """End the receiver's `serve`, with a notification that is attached to an empty write.

        A notification by itself could not be awaited, and NIXL 1.4 may only queue it.
        """
        self.write(Workload(0, *np.zeros((2, 1), np.int64)), "done")

    def serve(self) -> None:
        """Drive progress until the writer calls `dismiss`."""
        started = time.monotonic()
        while not self._agent.getNotifs({}):
            self._check_patience(started)

    def _segment(self, gpu: int | None) -> object:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _check_patience(self, started: float) -> None:
        if time.monotonic() - started > self._patience:
            raise TimeoutError(f"a bare NIXL write took more than {self._patience:g} s")
