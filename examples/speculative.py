"""Prefill gpt2 and its drafter in one process, and decode speculatively in another.

A broken drafter cache leaves the text right and only makes decoding slow. So this checks the
acceptance length: how many tokens each pass of the target yields.

Usage: python examples/speculative.py
"""

import asyncio
import multiprocessing
import sys
from functools import partial
from itertools import chain
from statistics import mean

import torch
import transformers

import akv
from akv.integrations.transformers import PagedKV, cache_argument

TARGET, DRAFTER = "openai-community/gpt2", "distilbert/distilgpt2"
SCOPE = akv.Scope(model=TARGET, revision="main", speculation={"drafter": DRAFTER})
DRAFTS, NEW_TOKENS, PAGES = 3, 8, 48
PROMPTS = [
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, Monday, Tuesday",
    "The cache moves from prefill to decode. The drafter moves with it. The cache moves",
    "The President of the United States met the Prime Minister of the",
]


async def compute(function, *arguments, **options):
    """Run `function` on a thread, and wait for that thread even if this call is cancelled.

    A thread cannot be stopped, and its pages must not be freed while it still writes to them.
    """
    thread = asyncio.create_task(asyncio.to_thread(function, *arguments, **options))
    try:
        return await asyncio.shield(thread)
    finally:
        await asyncio.wait([thread])


def prefill(models, tokenizer, pipe):
    """The prefill process. It sends each request's two caches as one transfer."""
    torch.set_num_threads(1)  # torch remakes its pool after a fork, and threads would race to do it
    kv = PagedKV(models[0], PAGES, page_tokens=16, drafter=models[1])
    pool = akv.PagePool(kv.cache)

    async def serve(runtime, number, ids):
        ticket = akv.Ticket(f"request {number}", source=runtime.endpoint, tokens=len(ids))
        pages = await pool.allocate(len(ids))
        try:
            token = int((await compute(kv.run, ids, pages, logits_to_keep=1)).argmax())
            await compute(kv.run, ids, pages, drafter=True, logits_to_keep=1)
            # Decode receives this twice: once whole, and once without the drafter's pages.
            return runtime.send(ticket, pages, aux=token, receivers=2, claim_timeout=600)
        finally:
            pool.free(pages)  # both models' pages come back with the release

    async def main():
        async with akv.Runtime(kv.cache, SCOPE) as runtime:
            prompts = enumerate(tokenizer(PROMPTS).input_ids)
            sends = await asyncio.gather(*(serve(runtime, *prompt) for prompt in prompts))
            pipe.send([send.ticket.to_dict() for send in sends])
            await asyncio.gather(*sends)

    asyncio.run(main())


def speculate(run, token, history):
    """Draft after `token`, and return the drafts that the target accepts and its own next token."""
    ids = [token]
    for step in range(DRAFTS + 1):  # the last step only adds the last draft to the cache
        ids.append(int(run(ids[-1:], history=history + step, drafter=True).argmax()))
    wanted = run(ids[:-1], history=history, drafter=False).argmax(-1).tolist()
    accepted = next((at for at in range(DRAFTS) if ids[at + 1] != wanted[at]), DRAFTS)
    return wanted[: accepted + 1]


@torch.inference_mode()
def alone(models, ids):
    """Decode in one process, on transformers' own caches. Return the tokens of each round."""
    caches = [transformers.DynamicCache() for _ in models]

    def run(ids, history, drafter):
        model, cache = models[drafter], caches[drafter]
        cache.crop(history - cache.get_seq_length())
        output = model(torch.tensor([ids]), use_cache=True, **{cache_argument(model): cache})
        return output.logits[0]

    run(ids, 0, drafter=True)
    token, history, rounds = int(run(ids, 0, drafter=False)[-1].argmax()), len(ids), []
    while history < len(ids) + NEW_TOKENS:
        rounds.append(speculate(run, token, history))
        token, history = rounds[-1][-1], history + len(rounds[-1])
    return rounds


async def decode(runtime, kv, pool, ticket, withhold):
    """Decode as `alone` does, but on pages that come from the prefill process."""
    # To withhold the drafter's cache, pretend that it is here already.
    have = {"full": 0, "drafter": ticket.tokens if withhold else 0}
    pages = await pool.allocate(ticket.tokens)
    try:
        result = await runtime.receive(ticket, pages, have=have)
        token, history, rounds = result.aux, ticket.tokens, []
        while history < ticket.tokens + NEW_TOKENS:
            pages = await pool.resize(pages, history + DRAFTS + 1, history=history)
            rounds.append(await compute(speculate, partial(kv.run, pages=pages), token, history))
            token, history = rounds[-1][-1], history + len(rounds[-1])
            pages = await pool.resize(pages, history, history=history)  # frees rejected drafts
        return rounds
    finally:
        pool.free(pages)


def acceptance(label, requests):
    """Print how many tokens each round of each request gave, and return the mean."""
    accepted = [[len(tokens) for tokens in rounds] for rounds in requests]
    print(f"{label:<17} {mean(chain(*accepted)):.2f} tokens a round: {accepted}", flush=True)
    return mean(chain(*accepted))


def texts(tokenizer, requests):
    return [tokenizer.decode([*chain(*rounds)][:NEW_TOKENS]) for rounds in requests]


def check(condition, text):
    if not condition:
        sys.exit(f"NOT TRUE: {text}")
    print(f"  {text}")


async def main(models, tokenizer, pipe):
    prompts = tokenizer(PROMPTS).input_ids
    expected = await asyncio.gather(*(asyncio.to_thread(alone, models, ids) for ids in prompts))
    length = acceptance("One process:", expected)

    kv = PagedKV(models[0], PAGES, page_tokens=4, drafter=models[1])
    pool, tickets = akv.PagePool(kv.cache), [akv.Ticket.from_dict(each) for each in pipe.recv()]
    async with akv.Runtime(kv.cache, SCOPE) as runtime:
        whole = await asyncio.gather(*(decode(runtime, kv, pool, t, False) for t in tickets))
        acceptance("Handed off:", whole)
        check(texts(tokenizer, whole) == texts(tokenizer, expected), "The text is the same.")
        check(whole == expected, "Every round accepts as many drafts.")

        kv.memory["full"].zero_()  # or the drafter might find its old cache in the same pages
        partly = await asyncio.gather(*(decode(runtime, kv, pool, t, True) for t in tickets))
        fallen = acceptance("Drafter withheld:", partly)
        check(texts(tokenizer, partly) == texts(tokenizer, expected), "The text is still the same.")
        check(fallen < length, "The acceptance length falls.")
        check(pool.free_pages == PAGES, f"All {PAGES} pages, which both models share, are free.")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the requests run side by side instead
    transformers.logging.disable_progress_bar()
    models = [transformers.AutoModelForCausalLM.from_pretrained(name) for name in (TARGET, DRAFTER)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    ours, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")  # before either has a runtime, to share the weights
    process = fork.Process(target=prefill, args=(models, tokenizer, theirs))
    process.start()
    theirs.close()
    try:
        asyncio.run(main(models, tokenizer, ours))
    finally:
        process.kill()
        process.join()
