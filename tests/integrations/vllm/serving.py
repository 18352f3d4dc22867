"""`vllm serve` as a function. The fork server imports this once, so that no server has to."""

import importlib
import sys

from vllm import ModelRegistry
from vllm.entrypoints.cli.main import main

# vLLM would import these only as it starts, and most of them again in each of its processes.
MODULES = [
    "tests.integrations.vllm.plugin.worker",  # first, since it adapts torch to a CPU
    "tests.integrations.vllm.plugin.attention",
    "tests.integrations.vllm.plugin.kernels",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.core",
]
# vLLM starts another Python to inspect a model, unless it is given the class.
ARCHITECTURES = [
    *("LlamaForCausalLM", "Gemma3ForCausalLM", "GPT2LMHeadModel"),
    *("DeepseekV3ForCausalLM", "GraniteMoeHybridForCausalLM", "Lfm2ForCausalLM"),
    "Blip2ForConditionalGeneration",
]

for module in MODULES:
    importlib.import_module(module)
for name in ARCHITECTURES:
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def serve(arguments):
    sys.argv[:] = "vllm", "serve", *arguments
    main()
