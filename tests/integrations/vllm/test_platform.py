"""The other tests mean something only if these hold."""

import pytest
import torch

from tests.integrations.vllm.servers import BLOCK, tiny_model
from tests.support.inference import new_prompt, same

pytestmark = pytest.mark.every_release


def from_transformers(model, prompt, tokens=6):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    answer, logprobs = [], []
    with torch.no_grad():
        for _ in range(tokens):
            best = model(torch.tensor([prompt + answer])).logits[0, -1].log_softmax(-1).max(-1)
            answer.append(best.indices.item())
            logprobs.append(best.values.item())
    return [(answer, logprobs)]


def test_servers_use_the_v2_model_runner_and_asynchronous_scheduling(prefill, decode, tp2):
    ranks = [rank for server in (prefill, decode, tp2) for rank in server.call("describe")]
    assert [rank["scheduler"] for rank in ranks] == ["AsyncScheduler"] * 4
    for rank in ranks:
        assert "vllm.v1.worker.gpu.model_runner.GPUModelRunner" in rank["runners"]


def test_a_single_server_answers_as_transformers_does(single):
    prompt = new_prompt(450)
    assert single.complete(prompt) == same(from_transformers(tiny_model(), prompt))


def test_one_wrong_head_in_any_block_of_the_longest_prompt_changes_the_answer(start):
    server, blocks = start("log"), 31
    prompt, other = new_prompt(blocks * BLOCK + 1), new_prompt(blocks * BLOCK + 1)
    expected = same(server.complete(prompt))
    server.complete(other)
    # A new server hands out its blocks in order, so these are the prompt's and 50 is the other's.
    for block in range(2, blocks + 1):
        swap = block % 2, block // 2 % 2, block, 50
        server.call("swap_blocks", *swap)
        assert server.complete(prompt) != expected, block
        server.call("swap_blocks", *swap)
    assert server.complete(prompt) == expected
