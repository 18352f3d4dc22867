"""Hand off three kinds of cache, and check that decode gives the same logits as with no handoff.

Usage: python examples/hybrid_models.py
"""

import asyncio
import sys

import torch
import transformers

import akv
from akv.integrations.transformers import PagedKV, cache_argument

PROMPT, STEPS = 150, 12
SMALL = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 6}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.1}
CONFIGS = {
    # Five layers in six see only the last 32 tokens.
    "Gemma3": transformers.Gemma3TextConfig(**SMALL, head_dim=16, sliding_window=32),
    # Latent attention: one head, whose two parts differ in width.
    "DeepseekV3": transformers.DeepseekV3Config(
        **SMALL, kv_lora_rank=32, q_lora_rank=32, qk_rope_head_dim=8, first_k_dense_replace=6
    ),
    # Two layers in three have convolution and recurrent state instead of attention.
    "Jamba": transformers.JambaConfig(
        **SMALL, attn_layer_period=3, attn_layer_offset=1, num_experts=1, num_experts_per_tok=1
    ),
}


@torch.inference_mode()
def without_handoff(model, ids):
    name = cache_argument(model)
    past = {name: model(torch.tensor([ids[:PROMPT]]), use_cache=True)[name]}
    steps = [model(torch.tensor([[token]]), use_cache=True, **past) for token in ids[PROMPT:]]
    return torch.cat([step.logits[0] for step in steps])


async def with_handoff(name, model, ids):
    here, there = PagedKV(model, pages=32, page_tokens=16), PagedKV(model, pages=32, page_tokens=6)
    for memory in there.memory.values():
        memory.fill_(0xFF)  # NaN: a byte that is read without having arrived spoils every logit
    scope, pool = akv.Scope(model=name, revision="random"), akv.PagePool(there.cache)

    sent = await akv.PagePool(here.cache).allocate(PROMPT)
    here.run(ids[:PROMPT], sent)
    async with akv.Runtime(here.cache, scope) as prefill, akv.Runtime(there.cache, scope) as decode:
        ticket = akv.Ticket(name, source=prefill.endpoint, tokens=PROMPT)
        pages = await pool.allocate(PROMPT)  # no pages for tokens that are behind a window
        _, result = await asyncio.gather(prefill.send(ticket, sent), decode.receive(ticket, pages))

    whole = 0
    for label, group in there.cache.groups.items():
        table = pages[label]
        whole += group.page_bytes * PROMPT // (group.page_tokens or PROMPT)
        print(f"  {label}: {len(table) - table.count(akv.NO_PAGE)} of {len(table)} pages allocated")
    saving = f", where full attention would take {whole:,}" if result.bytes < whole else ""
    print(f"  moved {result.bytes:,} bytes{saving}")

    logits = []
    for history in range(PROMPT, len(ids)):
        pages = await pool.resize(pages, history + 1, history=history)  # the window moves on
        logits.append(there.run([ids[history]], pages, history=history))
    return torch.cat(logits)


async def main():
    torch.manual_seed(0)
    ids, failed = torch.randint(256, (PROMPT + STEPS,)).tolist(), []
    for name, config in CONFIGS.items():
        print(name)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        error = (await with_handoff(name, model, ids) - without_handoff(model, ids)).abs().max()
        print(f"  the logits of {STEPS} decode steps differ by at most {error:.2g}")
        if not error <= 1e-5:  # NaN fails too
            failed.append(name)
    if failed:
        sys.exit(f"MISMATCH: {', '.join(failed)}")
    print("All three give the same logits after the handoff.")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()  # otherwise Jamba asks for its GPU kernels
    asyncio.run(main())
