import json
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import akv
from akv.cli import children
from akv.cli.main import main
from akv.cli.terminal import printable
from akv.integrations.transformers import PagedKV

pytestmark = pytest.mark.timeout(480)  # the first run downloads the model

TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def demo(*arguments):
    command = [sys.executable, "-m", "akv", "demo", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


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


def test_the_real_model_decodes_the_same_text_in_another_process():
    done = demo("--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["match"] is True
    assert "Paris" in report["text"] == report["expected"]
    assert report["bytes"] == 46_080 * report["prompt_tokens"]


def test_a_wrong_cache_is_a_mismatch_and_decode_never_sees_the_prompt(
    tiny_model, monkeypatch, capsys
):
    call, told_to_decode = children.Child.call, []

    async def prefill_another_prompt(child, method, **arguments):
        if method == "prefill":
            arguments["ids"] = [2, 2, 2, *arguments["ids"][3:]]
        if child.name == "decode":
            told_to_decode.extend(arguments)
        return await call(child, method, **arguments)

    monkeypatch.setattr(children.Child, "call", prefill_another_prompt)
    assert main(["demo", "--model", tiny_model, "--prompt", "a b a b a b", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["match"] is False
    assert told_to_decode == ["name", "tokens", "source", "ticket", "new_tokens"]


def test_a_users_mistake_gets_a_message_and_no_traceback(tiny_model):
    done = demo("--model", tiny_model, "--prompt", "a " * 3000, "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "the prompt has 3000 tokens" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_model_with_a_sliding_window_is_refused():
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**TINY, sliding_window=8))
    with pytest.raises(akv.LayoutError, match="SlidingWindow"):
        PagedKV(model, pages=4)


def test_text_cannot_steer_the_terminal():
    assert printable("é\n\x1b[2J\x07") == "é\n\\x1b[2J\\x07"
