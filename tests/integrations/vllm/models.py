"""Tiny models with each kind of cache. Each function returns a checkpoint's folder."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.integrations.vllm.servers import tiny_model

WINDOW = 48


def windows():
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    return tiny_model("gemma3_text", num_hidden_layers=3, sliding_window=WINDOW, layer_types=kinds)


def mla():
    return tiny_model(
        "deepseek_v3",
        num_key_value_heads=4,
        first_k_dense_replace=2,
        q_lora_rank=32,
        kv_lora_rank=512,
        qk_nope_head_dim=16,
        qk_rope_head_dim=64,
        head_dim=64,
        v_head_dim=16,
    )


def short_convolution():
    layers = ["conv", "full_attention"]
    return tiny_model("lfm2", layer_types=layers, conv_dim=128, block_dim=128, block_ff_dim=128)


def mamba(groups=1):
    return tiny_model(
        "granitemoehybrid",
        layer_types=["mamba", "attention"],
        num_local_experts=0,
        shared_intermediate_size=128,
        mamba_n_heads=8,
        mamba_d_head=16,
        mamba_expand=1,
        mamba_d_state=16,
        mamba_n_groups=groups,
        mamba_chunk_size=16,
    )


def delta_net():
    return tiny_model(
        "qwen3_next",
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    )


def eagle():
    """An EAGLE drafter for the default model. Its cache depends on each position's next token."""
    folder = tiny_model(num_hidden_layers=1, seed=3)
    weights = load_file(folder / "model.safetensors")
    if "fc.weight" not in weights:
        ours = "model.layers.", "model.embed_tokens."
        weights = {n.removeprefix("model."): w for n, w in weights.items() if n.startswith(ours)}
        del weights["layers.0.input_layernorm.weight"]
        size = weights["embed_tokens.weight"].shape[1]
        weights["fc.weight"] = np.random.default_rng(0).normal(0, 0.1, (size, 2 * size)).astype("f")
        save_file(weights, folder / "model.safetensors")
    return folder
