"""A worker's pages on a device, where the supervisor cannot look."""

import asyncio

import numpy as np
import torch

from tests.chaos.memory import FACTORS, IN_FLUX, Memory


class DeviceMemory(Memory):
    """Only its worker checks it. The shared memory expects nothing, and shows only glimpses."""

    def __init__(self, path, device):
        super().__init__(path)
        self._stamps = np.full(self.pages, IN_FLUX, np.uint64)
        self.tensor = torch.empty(self.words.shape, dtype=torch.int64, device=device)
        self._factors = self._upload(FACTORS)[:, :, None]

    def glimpse(self, table):
        first = self.tensor[..., 0, 0][:, :, table].cpu().numpy().view(np.uint64)
        self.words[:, :, table, 0, 0] = first
        return first

    async def show(self, table, transfer):
        while not transfer.done():
            self.glimpse(table)
            await asyncio.sleep(0.0005)

    def _store(self, table, stamps):
        self.tensor[:, :, table] = self._contents(stamps)

    def _intact(self, table, stamps):
        same = self.tensor[:, :, table] == self._contents(stamps)
        return same.movedim(2, 0).flatten(1).all(1).tolist()

    def _contents(self, stamps):
        return self._factors * self._upload(stamps)[:, None, None]

    def _upload(self, words):
        return torch.tensor(words.view(np.int64), device=self.tensor.device)
