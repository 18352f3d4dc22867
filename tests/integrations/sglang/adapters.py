"""LoRA adapters for the tiny Llama, on a CPU."""

import json
from functools import partial

import torch
from safetensors.torch import save_file

from tests.support.tiny_models import SIZES


def pin_no_memory():
    """SGLang's LoRA code asks for pinned memory, which needs a GPU."""

    def unpinned(function):
        return lambda *arguments, pin_memory=False, **options: function(*arguments, **options)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def with_adapter(folder, seed=0):
    """Save a LoRA adapter, and return the flags that serve it. Its id depends on its path."""
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    random = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight".format
    heads = SIZES["num_attention_heads"] * SIZES["head_dim"]
    tensors = {name("A"): random(8, heads) / 8, name("B"): random(SIZES["hidden_size"], 8) / 8}
    save_file(tensors, folder / "adapter_model.safetensors")
    return "--lora-paths", f"tuned={folder}", "--lora-backend", "torch_native"
