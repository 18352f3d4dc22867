import asyncio
import json

import pytest
import tokenizers
import torch
import transformers

from akv.cli import children
from akv.cli.demo import command
from akv.cli.demo.worker import DemoWorker
from akv.cli.main import main
from akv.cli.terminal import printable
from tests.support import commands
from tests.support.forks import preload

preload("akv.cli.demo.worker")

pytestmark = pytest.mark.timeout(480)  # the first run downloads the model

TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def tiny_model(tmp_path):
    """A folder with random weights, and a tokenizer that knows three words."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TINY, initializer_range=1.0, eos_token_id=None)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.fixture
def forked_workers(monkeypatch):
    monkeypatch.setattr(command, "spawn", commands.spawn)


def test_the_real_model_decodes_the_same_text_in_another_process(forked_workers, capfd):
    status, done = main(["demo", "--json"]), capfd.readouterr()
    assert status == 0, done.err
    report = json.loads(done.out)
    assert report["match"] is True
    assert "Paris" in report["text"] == report["expected"]
    assert report["bytes"] == 46_080 * report["prompt_tokens"]
    assert report["streamed"] is True
    assert report["path"] == "shared-slots"
    assert "over the shared-slots path" in done.err
    assert report["exposed_ms"] > 0  # the first token travels last


def test_the_same_text_is_decoded_over_nixl(tiny_model, forked_workers, monkeypatch, capsys):
    monkeypatch.setenv("UCX_TLS", "^sm")
    assert main(["demo", "--model", tiny_model, "--prompt", "a b c " * 11, "--json"]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert (report["match"], report["path"], "over the nixl path" in err) == (True, "nixl", True)


@pytest.mark.parametrize(("allowed", "path"), [("all", "shared-slots"), ("^sm", "nixl")])
@pytest.mark.parametrize("stream", [True, False])
async def test_layers_land_while_prefill_runs_only_if_it_streams(
    tiny_model, monkeypatch, stream, allowed, path
):
    monkeypatch.setenv("UCX_TLS", allowed)
    prefill, decode, ids = DemoWorker(), DemoWorker(), [0, 1, 2, 1] * 10
    loop, landed = asyncio.get_running_loop(), []

    async def first_layer_lands():
        done, _ = await asyncio.wait([layer], timeout=60 if stream else 0.2)
        landed.append(bool(done))

    def hold_up_prefill(*_):
        asyncio.run_coroutine_threadsafe(first_layer_lands(), loop).result()

    async with prefill._exits, decode._exits:
        for worker in prefill, decode:
            await worker.load(tiny_model)
        await decode.start(len(ids), [])
        await decode.connect(await prefill.start(len(ids), []))
        await decode.receive(await prefill.admit(ids))
        layer = asyncio.create_task(decode._receive.layer(0))
        prefill._model.model.layers[1].register_forward_pre_hook(hold_up_prefill)
        _, moved, _ = await asyncio.gather(prefill.prefill(stream), decode.arrival(), layer)
        assert (landed, moved["path"]) == ([stream], path)
        assert await decode.decode(8) == await decode.generate(ids, 8)


def test_a_wrong_cache_is_a_mismatch_and_decode_never_sees_the_prompt(
    tiny_model, forked_workers, monkeypatch, capsys
):
    call, told_to_decode = children.WorkerProcess.call, []

    async def prefill_another_prompt(child, method, **arguments):
        if method == "admit":
            arguments["ids"] = [2, 2, 2, *arguments["ids"][3:]]
        if child.name == "decode":
            told_to_decode.extend(arguments)
        return await call(child, method, **arguments)

    monkeypatch.setattr(children.WorkerProcess, "call", prefill_another_prompt)
    options = ["--model", tiny_model, "--prompt", "a b a b a b", "--json", "--no-stream"]
    assert main(["demo", *options]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["match"], report["streamed"]) == (False, False)
    assert told_to_decode == ["name", "tokens", "stores", "source", "ticket", "new_tokens"]


def test_a_second_run_reuses_the_prefix_and_another_first_word_does_not(
    tiny_model, forked_workers, tmp_path, capsys
):
    def run(prompt):
        store = str(tmp_path / "a store #1?")
        assert (
            main(["demo", "--model", tiny_model, "--prompt", prompt, "--store", store, "--json"])
            == 0
        )
        return json.loads(capsys.readouterr().out)

    first, second, other = map(run, ["a b c " * 11, "a b c " * 11, "b b c " + "a b c " * 10])
    assert [each["cached_tokens"] for each in (first, second, other)] == [0, 32, 0]
    assert second["text"] == first["text"]


def test_a_users_mistake_gets_a_message_and_no_traceback(tiny_model, forked_workers, capfd):
    assert main(["demo", "--model", tiny_model, "--prompt", "a " * 3000, "--json"]) == 2
    out, err = capfd.readouterr()
    assert (out, "the prompt has 3000 tokens" in err, "Traceback" in err) == ("", True, False)


def test_text_cannot_steer_the_terminal():
    assert printable("é\n\x1b[2J\x07") == "é\n\\x1b[2J\\x07"
