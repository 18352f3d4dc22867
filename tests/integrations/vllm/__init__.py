"""Tests that run inside vLLM. Importing this sets what vLLM and Triton read when they load."""

import os

os.environ |= {
    # Triton's kernels run in its interpreter. vLLM allows that only if it is shown no GPU.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # Even an eager model would compile a few functions, which takes over a minute.
    "TORCH_COMPILE_DISABLE": "1",
    # Nothing listens on or dials anything but loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    # Many servers share a few cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # with any value, data-parallel engines may share a NUMA node
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # A server that thaws would otherwise close the router's connection, with a request in it.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    # A spawned engine core or worker would import everything again.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}
