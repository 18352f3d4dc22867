"""A platform plug-in on which vLLM's official wheel, whose kernels are for GPUs, runs on a CPU."""


def platform_name():
    return "tests.integrations.vllm.plugin.platform.TorchPlatform"
