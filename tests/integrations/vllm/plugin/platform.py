"""The platform. It leaves the scheduler, the executor and the model runner as a GPU has them."""

import torch
from vllm.platforms.cpu import CpuPlatform


class TorchPlatform(CpuPlatform):
    def is_sleep_mode_available(self):
        return True

    def is_cumem_allocator_available(self):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """This replaces the CPU platform's version, which turns asynchronous scheduling off."""
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        compilation.mode, compilation.custom_ops = CompilationMode.NONE, ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.parallel_config.worker_cls = "tests.integrations.vllm.plugin.worker.TorchWorker"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """Choose the block size as a GPU does."""
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        from vllm.config import get_current_vllm_config

        if selected_backend is not None:  # such as a GPU's, for a test that runs no forward pass
            return selected_backend.get_path()
        if attn_selector_config.use_mla:
            return "tests.integrations.vllm.plugin.mla.TorchMLABackend"
        if get_current_vllm_config().parallel_config.decode_context_parallel_size > 1:
            return "tests.integrations.vllm.plugin.context_parallel.ContextParallelBackend"
        return "tests.integrations.vllm.plugin.attention.TorchBackend"

    @classmethod
    def import_kernels(cls):
        """The wheel has no CPU kernels, but vLLM names a few even where it does not need them."""
        torch.ops._C.init_cpu_memory_env = lambda numa_nodes: None
        torch.ops._C.gelu_new = NotImplemented

    @classmethod
    def register_triton_kernel_overrides(cls):
        import tests.integrations.vllm.plugin.kernels
        import tests.integrations.vllm.plugin.masks
        import tests.integrations.vllm.plugin.recurrent  # noqa: F401

    @classmethod
    def discover_numa_topology(cls):
        """Reserve no core for NixlConnector, or it would move every server to that one."""
        return []
