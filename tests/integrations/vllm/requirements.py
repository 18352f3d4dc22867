"""Print the requirements of the installed vLLM that a text model needs on the test platform."""

from importlib.metadata import requires

# Names that begin like these are GPU kernels and loaders, or codecs. The Makefile chooses torch.
LEFT_OUT = (
    *("torch", "nvidia", "flashinfer", "humming", "quack", "tilelang", "tokenspeed"),
    *("fastsafetensors", "instanttensor", "pynvvideocodec"),
)

for requirement in requires("vllm"):
    if not requirement.lower().startswith(LEFT_OUT) and "extra ==" not in requirement:
        print(requirement)
