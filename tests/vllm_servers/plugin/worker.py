"""vLLM's CPU worker, which drives the same V2 model runner as a GPU's."""

from vllm.v1.worker.cpu_worker import CPUWorker


class TorchWorker(CPUWorker):
    pass
