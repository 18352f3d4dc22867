"""Real servers with each kind of cache that can run on a CPU, against a single server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.sglang import kernels
from tests.integrations.sglang.servers import ROLES, Server, routed, running, save_model
from tests.support.inference import new_prompt, same

WINDOW = 40
MODELS = {
    "llama": {},
    "gemma3_text": {
        "num_hidden_layers": 3,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "moe_layer_freq": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
        "head_dim": 16,
        "rope_parameters": {  # SGLang has no other kind on a CPU
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 2.0,
            "original_max_position_embeddings": 4096,
        },
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {
        "mamba_d_ssm": 128,
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "mamba_n_groups": 2,
    },
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}
RECURRENT = "lfm2", "falcon_h1", "qwen3_next"


def server(folder, kind, role, *flags, **options):
    if kind in RECURRENT:  # on a CPU, SGLang cannot keep state for a prefix
        flags = *flags, "--disable-radix-cache"
    options |= {"prepare": kernels.install, "environment": {"SGLANG_MAMBA_CONV_DTYPE": "float32"}}
    return Server(folder / f"{role or 'single'}.log", folder / "model", role, *flags, **options)


@pytest.mark.parametrize(
    ("kind", "prefill", "decode"),
    [
        ("llama", (1, "--page-size 1"), (2, "--page-size 16")),
        ("gemma3_text", (2, "--page-size 1"), (1, "--disaggregation-decode-enable-radix-cache")),
        ("gemma3_text", (1, ""), (1, "--page-size 1")),
        ("deepseek_v3", (1, "--page-size 32"), (2, "--page-size 1")),
        ("lfm2", (2, ""), (1, "")),
        ("falcon_h1", (1, ""), (2, "")),
        ("qwen3_next", (2, "--page-size 1"), (1, "")),
    ],
    ids=str,
)
def test_unlike_servers_answer_as_one(tmp_path, kind, prefill, decode):
    save_model(tmp_path / "model", kind, **MODELS[kind])
    servers = [
        server(tmp_path, kind, role, *flags.split(), tp=tp)
        for role, (tp, flags) in ((None, (1, "")), ("prefill", prefill), ("decode", decode))
    ]
    # Around a window's edge and a chunk's. The last begins with a prompt that prefill has cached.
    prompts = [new_prompt(length) for length in (2, WINDOW, WINDOW + 1, 64, 65, 150)]
    longer = prompts[-1] + new_prompt(30)
    with running(*servers) as (single, *others), routed(*others) as pair:
        with pair.carrying(), ThreadPoolExecutor(len(prompts)) as clients:
            answers = list(clients.map(pair.router.complete, prompts))
        assert answers == [same(single.complete(prompt)) for prompt in prompts]
        assert pair.complete(longer) == same(single.complete(longer))


def drafters_keys(rank):
    pool = rank.scheduler.draft_worker.primary_draft_kv_pool
    rows = pool.get_key_buffer(1)[pool.page_size :].flatten(1)
    return sorted(rows[rows.any(1)].tolist())


def test_a_drafters_cache_arrives(tmp_path):
    """A CPU has no kernels to verify drafts with, so the request ends with its first token."""
    save_model(tmp_path / "model")
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-eagle-topk", "1"]
    flags += ["--speculative-num-steps", "1", "--speculative-num-draft-tokens", "2"]
    flags += ["--speculative-draft-model-path", str(save_model(tmp_path / "drafter", seed=1))]
    servers = [server(tmp_path, "llama", role, *flags) for role in ROLES]
    with running(*servers), routed(*servers) as pair:
        pair.complete(new_prompt(150), tokens=1)
        (sent,), (received,) = (each.ask(drafters_keys) for each in servers)
        assert len(sent) == 150
        assert received == sent
