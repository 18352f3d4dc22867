"""The demo's router: it hands a ticket from prefill to decode, and checks the reply."""

import os

from akv.cli.children import spawn, together
from akv.cli.terminal import print_json, printable, progress
from akv.errors import ConfigError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France, and what is it known for?"
NEW_TOKENS = 40

_WORKER = "akv.cli.demo.worker"


async def run(model: str, prompt: str, *, stream: bool, stores: list[str], as_json: bool) -> int:
    # These import torch, which other commands do without.
    from akv.prefix.tier import Tier
    from akv.runtime.load_backends import tier_of

    try:
        tiers = [tier_of(store) for store in stores]  # before the model takes its time to load
    except ValueError as error:
        raise ConfigError(f"--store: {error}") from None
    env = os.environ | {"TRANSFORMERS_VERBOSITY": "error"}
    quiet = env | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # one process shows the download
    async with (
        spawn("reference", _WORKER, env) as reference,
        spawn("prefill", _WORKER, quiet) as prefill,
        spawn("decode", _WORKER, quiet) as decode,
    ):
        progress(f"loading {model}")
        await reference.call("load", name=model)
        ids = await reference.call("tokenize", prompt=prompt, new_tokens=NEW_TOKENS)
        await together(prefill.call("load", name=model), decode.call("load", name=model))
        source, _ = await together(
            prefill.call("start", tokens=len(ids), stores=stores),
            decode.call("start", tokens=len(ids), stores=[]),
        )
        await decode.call("connect", source=source)

        ticket = await prefill.call("admit", ids=ids)
        await decode.call("receive", ticket=ticket)  # the ticket is all that decode gets

        progress(f"prefilling {len(ids)} tokens in process {prefill.process.pid}")
        ran, moved = await together(prefill.call("prefill", stream=stream), decode.call("arrival"))
        exposed_ms = 1e3 * (moved["at"] - ran["ended"])
        progress(
            f"{'streamed' if stream else 'sent'} {moved['bytes']:,} bytes in {moved['pages']} "
            f"scattered pages over the {moved['path']} path, "
            f"done {exposed_ms:.1f} ms after prefill"
        )
        prefill_ms, saved_ms = 1e3 * (ran["ended"] - ran["started"]), 0.0
        if ran["cached"]:
            whole_ms = 1e3 * await prefill.call("time_whole_prefill")
            saved_ms = whole_ms - prefill_ms
            saving = f"{saved_ms:.0f} ms" if saved_ms > 0 else "no time that shows"
            progress(
                f"{ran['cached']} of the {len(ids)} tokens came from the store: prefill took "
                f"{prefill_ms:.0f} ms and not {whole_ms:.0f}, which saved {saving}"
            )
        elif any(isinstance(tier, Tier) for tier in tiers):
            progress("the store had none of this prompt: run again to reuse it")
        elif stores:
            progress("nothing was reused, and a memory tier ends with its process: add a directory")
        progress(f"decoding in process {decode.process.pid}")
        reply = await decode.call("decode", new_tokens=NEW_TOKENS)
        await together(prefill.call("stop"), decode.call("stop"))

        progress(f"running the same prompt whole in process {reference.process.pid}")
        expected = await reference.call("generate", ids=ids, new_tokens=NEW_TOKENS)

    match = reply["ids"] == expected["ids"]
    if as_json:
        print_json(
            {
                "match": match,
                "text": reply["text"],
                "bytes": moved["bytes"],
                "path": moved["path"],
                "expected": expected["text"],
                "prompt_tokens": len(ids),
                "streamed": stream,
                "cached_tokens": ran["cached"],
                "prefill_ms": prefill_ms,
                "saved_ms": saved_ms,
                "exposed_ms": exposed_ms,
            }
        )
    else:
        print(f"\n{printable(reply['text'])}\n", flush=True)
    if match:
        progress(f"match: all {len(reply['ids'])} tokens equal the single-process run's")
    else:
        progress(f"MISMATCH: the single-process run gave\n{expected['text']}")
    return 0 if match else 1
