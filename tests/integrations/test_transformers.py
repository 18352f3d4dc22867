"""PagedKV, on each kind of cache layer that transformers has."""

import asyncio

import pytest
import torch
import transformers

import akv
from akv.integrations.transformers import PagedKV, cache_argument

TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
# The indexers choose far fewer tokens than the prompt has, so a wrong key changes the logits.
INDEXER = {"index_n_heads": 8, "index_head_dim": 8, "index_topk": 4, "q_lora_rank": 16}
SPARSE = INDEXER | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "kv_lora_rank": 16}
SPARSE |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
COMPRESSED = INDEXER | {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 8}
COMPRESSED |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
COMPRESSED |= {"o_groups": 2, "o_lora_rank": 8, "hc_sinkhorn_iters": 2, "hc_mult": 2}
RATES = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}
COMPRESSED |= {"compress_rates": RATES, "layer_types": list(RATES)}
POOLED = {"indexer_n_heads": 8, "indexer_head_dim": 8, "indexer_budget": 8, "head_dim": 8}
POOLED |= {"full_attention_interval": 2, "hc_lowrank": 8, "linear_num_value_heads": 2}
POOLED |= {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MODELS = {  # the model type, its options and its groups
    "full": ("llama", {}, ["full"]),
    "window": ("mistral", {"sliding_window": 8}, ["window 8"]),
    "state": ("mamba", {"state_size": 4}, ["state"]),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}, ["full", "state"]),
    "both in a layer": ("falcon_h1", MAMBA, ["full", "state"]),
}
if HAS_COMPRESSED := hasattr(transformers.cache_utils, "DynamicCompressedLayer"):
    MODELS |= {
        "indexer": ("deepseek_v32", SPARSE, ["full"]),
        "compressed": (
            "deepseek_v4",
            COMPRESSED,
            ["compressed 2", "compressed 8", "window 8", "state"],
        ),
        "pooled indexer": ("qwen4_text", POOLED, ["full", "compressed 4", "state"]),
    }
IDS = torch.randint(64, (36,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPT = 29


def build(kind, **changes):
    name, options, _ = MODELS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **TINY | options | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def poisoned(*arguments, **options):
    kv = PagedKV(*arguments, **options)
    for memory in kv.memory.values():
        memory.fill_(0xFF)
    return kv, akv.PagePool(kv.cache)


@torch.inference_mode()
def assert_logits(logits, model, start, stop=None):
    """They must be those of a run with no cache at all."""
    expected = model(torch.tensor([IDS]), use_cache=False).logits[0, start:stop]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", MODELS)
async def test_a_streamed_request_continues_in_pages_of_another_size(kind):
    model, scope = build(kind), akv.Scope(model=kind, revision="1")
    (here, ours), (there, theirs) = poisoned(model, 16, 4), poisoned(model, 16, 3)
    assert list(here.cache.groups) == MODELS[kind][2]
    sent, pages = await ours.allocate(PROMPT), await theirs.allocate(PROMPT)
    loop, fed = asyncio.get_running_loop(), []
    async with akv.Runtime(here.cache, scope) as prefill, akv.Runtime(there.cache, scope) as decode:
        ticket = akv.Ticket("r", source=prefill.endpoint, tokens=PROMPT)
        stream, receive = prefill.stream(ticket), decode.receive(ticket, pages)

        async def move(layer):
            stream.feed(sent, layers=[layer])
            await receive.layer(layer)  # so whatever is written later is lost
            fed.append(layer)

        def on_layer(layer):
            asyncio.run_coroutine_threadsafe(move(layer), loop).result()

        await asyncio.to_thread(here.run, IDS[:PROMPT], sent, on_layer=on_layer)
        stream.finish()
        await asyncio.gather(stream, receive)
    counted = hasattr(transformers.cache_utils.LinearAttentionLayer(), "cumulative_length_linear")
    assert fed == ([1, 0] if kind == "convolution" and not counted else [0, 1])

    with torch.inference_mode():
        past = {cache_argument(model): there.load(pages, PROMPT)}
        output = model(torch.tensor([IDS[PROMPT : PROMPT + 1]]), use_cache=True, **past)
    assert_logits(output.logits[0], model, PROMPT, PROMPT + 1)
    logits = []
    for history in range(PROMPT, len(IDS)):
        pages = await theirs.resize(pages, history + 1, history=history)
        logits.append(there.run([IDS[history]], pages, history=history))
    assert_logits(torch.cat(logits), model, PROMPT)


async def test_a_window_takes_chunks_and_rejected_drafts_in_fewer_pages_than_the_prompt_has():
    model = build("window")
    kv, pool = poisoned(model, 8, 2)
    pages, logits = await pool.allocate(0), []
    for history in range(0, len(IDS), 4):
        pages = await pool.resize(pages, history + 7, history=history, wait=False)
        logits.append(kv.run([*IDS[history : history + 4], 1, 2, 3], pages, history=history)[:4])
    assert_logits(torch.cat(logits), model, 0)


@pytest.mark.skipif(not HAS_COMPRESSED, reason="transformers is older than 5.26")
@pytest.mark.parametrize("kind", ["indexer", "compressed"])
async def test_a_prompt_runs_in_chunks_that_end_within_compressed_rows(kind):
    model = build(kind)
    kv, pool = poisoned(model, 16, 4)
    pages = await pool.allocate(len(IDS), history=0)
    logits = [kv.run(IDS[n : n + 7], pages, history=n) for n in range(0, len(IDS), 7)]
    assert_logits(torch.cat(logits), model, 0)


@pytest.mark.skipif(not HAS_COMPRESSED, reason="transformers is older than 5.26")
async def test_latent_attention_may_have_no_rope_as_in_glm5_next():
    text = TINY | SPARSE | {"qk_rope_head_dim": 0, "index_kpool": 4, "index_topk": 8}
    text |= {"layer_types": ["indexed_attention"] * 2, "pad_token_id": 0, "hc_sinkhorn_iters": 2}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"intermediate_size": 16, "projection_intermediate_size": 16, "patch_size": 2}
    config = transformers.Glm5NextConfig(text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.Glm5NextForConditionalGeneration(config).eval()
    kv, pool = poisoned(model, 16, 4)
    kv.run(IDS[:PROMPT], pages := await pool.allocate(len(IDS), history=0))
    assert_logits(kv.run(IDS[PROMPT:], pages, history=PROMPT), model, PROMPT)


@pytest.mark.parametrize("kind", ["full", "window", "both in a layer"])
async def test_a_drafter_lives_in_its_targets_memory(kind):
    target, drafter = build("full", num_hidden_layers=4), build(kind)
    kv, pool = poisoned(target, 16, 4, drafter=drafter)
    assert list(kv.memory) == ["full"]
    pages, layers = await pool.allocate(len(IDS), history=0), []
    assert pool.free_pages == 16 - sum(map(len, pages.values()))
    for is_drafter in False, True:
        kv.run(IDS[:-1], pages, drafter=is_drafter, on_layer=layers.append)
    assert layers == list(range(6))
    for model in target, drafter:
        logits = kv.run(IDS[-1:], pages, history=len(IDS) - 1, drafter=model is drafter)
        assert_logits(logits, model, -1)


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        ([0, 1], "must map the group 'full'"),
        ({"full": [0]}, "token 4 has no page"),
        ({"full": [akv.NO_PAGE, 1]}, "token 0 has no page"),
        ({"full": [0, 4]}, "its table gives 4"),
    ],
)
def test_a_token_without_a_page_is_refused_before_anything_is_written(pages, message):
    kv = PagedKV(build("full"), 4, 4)
    with pytest.raises(akv.PageError, match=message):
        kv.run(IDS[:6], pages)
    assert not kv.memory["full"].any()


def test_a_cache_of_another_kind_is_refused_by_name():
    options = {"num_local_experts": 2, "num_experts_per_tok": 1}
    config = transformers.AutoConfig.for_model("minimax", **TINY | options)
    with pytest.raises(akv.LayoutError, match="cannot be paged: its cache has MiniMaxCache"):
        PagedKV(transformers.AutoModelForCausalLM.from_config(config), 4)


def test_a_cache_layer_of_another_kind_is_refused_by_name(monkeypatch):
    class KeepsMore(transformers.DynamicLayer):
        pass

    kinds = transformers.cache_utils.DYNAMIC_LAYER_TYPE_MAPPING
    monkeypatch.setitem(kinds, "full_attention", KeepsMore)
    with pytest.raises(akv.LayoutError, match="cannot be paged: its cache has KeepsMore"):
        PagedKV(build("full"), 4)


@pytest.mark.parametrize("kind", MODELS)
async def test_a_prefix_that_is_restored_from_a_store_gives_the_same_logits(kind, tmp_path):
    model, prompt = build(kind), akv.Prompt(IDS)
    (here, ours), (there, theirs) = poisoned(model, 16, 4), poisoned(model, 16, 4)
    options = {
        "scope": akv.Scope(model=kind, revision="1"),
        "transport": "tcp",
        "stores": [tmp_path],
    }
    async with akv.Runtime(here.cache, **options) as first:
        here.run(IDS[:32], pages := await ours.allocate(32))
        await first.publish(prompt, pages, tokens=32)
    async with akv.Runtime(there.cache, **options) as second:
        assert await second.lookup(prompt) == 32
        pages = await theirs.allocate(len(IDS), history=32)
        result = await second.fetch(prompt, pages, tokens=32)
    if kind == "window":
        assert result.bytes == 2 * there.cache.page_bytes  # of eight
    logits = [there.run([IDS[n]], pages, history=n) for n in range(result.tokens, len(IDS))]
    assert_logits(torch.cat(logits), model, 32)


@pytest.mark.parametrize("kind", MODELS)
async def test_several_tokens_continue_a_prefix_in_one_call(kind):
    kv, pool = poisoned(model := build(kind), 16, 4)
    pages, layers = await pool.allocate(len(IDS), history=0), []
    kv.run(IDS[:16], pages)
    assert_logits(kv.run(IDS[16:24], pages, history=16, on_layer=layers.append), model, 16, 24)
    assert sorted(layers) == [0, 1]
    assert_logits(kv.run(IDS[24:], pages, history=24, logits_to_keep=2), model, len(IDS) - 2)
