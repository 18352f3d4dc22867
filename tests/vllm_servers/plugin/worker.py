"""vLLM's CPU worker, which drives the same V2 model runner as a GPU's."""

from vllm.v1.worker.cpu_worker import CPUWorker


class TorchWorker(CPUWorker):
    def describe(self):
        scheduler = self.vllm_config.scheduler_config.get_scheduler_cls()
        runners = [f"{each.__module__}.{each.__name__}" for each in type(self.model_runner).mro()]
        return {"scheduler": scheduler.__name__, "runners": runners}

    def swap_blocks(self, layer, head, first, second):
        """Exchange one head of two blocks in one layer, as a faulty transfer might."""
        cache = self.model_runner.kv_caches[layer]
        cache[[first, second], head] = cache[[second, first], head]
