"""vLLM's CPU worker, which drives the same V2 model runner as a GPU's."""

import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.worker.cpu_worker import CPUWorker

import akv
from akv.integrations.common import Fetch


class TorchWorker(CPUWorker):
    def describe(self):
        scheduler = self.vllm_config.scheduler_config.get_scheduler_cls()
        runners = [f"{each.__module__}.{each.__name__}" for each in type(self.model_runner).mro()]
        return {"scheduler": scheduler.__name__, "runners": runners}

    def swap_blocks(self, layer, head, first, second):
        """Exchange one head of two blocks in one layer, as a faulty transfer might."""
        cache = self.model_runner.kv_caches[layer]
        cache[[first, second], head] = cache[[second, first], head]

    def sleep(self, level=1):
        """Call the connector as a GPU's worker does, and ruin the cache instead of unmapping it."""
        self.discard(("kv_cache",))

    @torch.inference_mode()
    def discard(self, tags):
        if has_kv_transfer_group():
            get_kv_transfer_group().unregister_kv_caches()
        for cache in self.model_runner.kv_caches:
            cache.fill_(7)

    def wake_up(self, tags=None):
        if has_kv_transfer_group() and (tags is None or "kv_cache" in tags):
            get_kv_transfer_group().restore_kv_caches()

    def lend_cache(self, rank):
        """One rank lends its cache's memory to a weight update, as one that is short of it does."""
        if self.rank == int(rank):
            self.discard(("kv_cache",))
            self.wake_up()

    def reload_from(self, folder):
        self.reload_weights(weights_path=folder)

    def load_from(self, folder):
        """Update the weights as the worker extensions of training frameworks do."""
        self.get_model().load_weights(load_file(Path(folder, "model.safetensors")).items())

    def write_from(self, folder):
        """Update the weights behind vLLM's back."""
        model = self.get_model()
        type(model).load_weights(model, load_file(Path(folder, "model.safetensors")).items())

    def has_runtime(self):
        return get_kv_transfer_group()._worker.source_of_statistics is not None

    def miss_next_fetch(self, rank, gate):
        """One rank's next fetch finds nothing, as if it had been evicted since the lookup.

        The rank then makes the file `gate`, and goes on once that has been removed.
        """
        engine = get_kv_transfer_group()._worker._engine

        def submit(orders):
            for order in (each for each in orders if isinstance(each, Fetch)):
                order.prompt = akv.Prompt([0] * len(order.prompt), key=order.prompt.key)
                del engine.submit
                Path(gate).touch()
                while Path(gate).exists():
                    time.sleep(0.01)
            type(engine).submit(engine, orders)

        if self.rank == int(rank):
            engine.submit = submit

    def break_runtime(self):
        async def fault():
            raise RuntimeError("a planted fault")

        runtime = get_kv_transfer_group()._worker.source_of_statistics
        runtime.call(lambda runtime: runtime._lifetime.peers._driver.spawn(fault))
