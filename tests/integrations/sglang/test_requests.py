"""Every kind of request, through the router, with the settings that SGLang and akv default to."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.sglang.by_hand import Request
from tests.integrations.sglang.probe import Rank
from tests.integrations.sglang.servers import CHUNK, PAGE, TOKEN_BYTES, answer_of, request, serving
from tests.support.inference import new_prompt, same, until
from tests.support.tiny_models import text_of


@pytest.fixture(scope="module")
def shared(logs, model):
    with serving(logs, model) as pair:
        yield pair


@pytest.fixture
def pair(shared):
    yield shared
    until(shared.is_empty)


@pytest.mark.parametrize("tokens", [1, PAGE - 1, PAGE, PAGE + 1, CHUNK, CHUNK + 1, 150, 2000])
def test_a_pair_answers_as_one_server_does(pair, single, tokens):
    prompt, received = new_prompt(tokens), pair.decode.moved_bytes("receive")
    assert pair.complete(prompt) == same(single.complete(prompt))
    moved = (pair.decode.moved_bytes("receive") - received) / TOKEN_BYTES
    assert tokens <= moved < tokens + PAGE


def swap_last_values(rank, first, second):
    pages = rank.tensors()[-1].unflatten(0, (-1, PAGE))
    pages[[first, second]] = pages[[second, first]]


def test_one_wrong_page_of_one_tensor_changes_the_answer(pair):
    """Every comparison in this suite rests on this."""
    pair.prefill.wipe()  # so that the prompt's pages are the first, after SGLang's page 0
    pair.complete(prompt := new_prompt(20 * PAGE + 1))
    pair.complete(new_prompt(20 * PAGE))
    [(tokens, logprobs)] = pair.complete(prompt)
    for page in range(1, 21):
        pair.prefill.ask(swap_last_values, page, 30)
        [(new_tokens, new_logprobs)] = pair.complete(prompt)
        # The first token is prefill's. The others show what decode was given.
        assert [(new_tokens[1:], new_logprobs[1:])] != same([(tokens[1:], logprobs[1:])])
        pair.prefill.ask(swap_last_values, page, 30)
    assert pair.complete(prompt) == same([(tokens, logprobs)])


def test_chunks_reach_decode_while_prefill_still_computes(pair, single):
    prefill, decode, _ = pair
    decode.wipe()
    with pair.carrying():
        with prefill.stopping_after(2):
            sent = Request(prefill, new_prompt(6 * CHUNK)).send(prefill, decode)
            # The overlap scheduler looks at a step's result once it has begun the next step.
            until(lambda: decode.ask(Rank.written_tokens) >= [CHUNK])
            prefill.ask(Rank.allow_steps, 2)
            until(lambda: decode.ask(Rank.written_tokens) >= [3 * CHUNK])
            until(prefill.is_held)
            assert not sent.has_ended(decode)
        assert sent.answer(decode) == same(single.complete(sent.prompt))


def test_a_request_for_one_token_gets_the_one_that_prefill_chose(pair, single):
    prompt = new_prompt(100)
    assert pair.complete(prompt, tokens=1) == same(single.complete(prompt, tokens=1))


def test_decode_goes_on_from_the_first_token_that_prefill_sampled(pair, single):
    prefill, decode, _ = pair
    prompt, firsts = new_prompt(40), set()
    for _ in range(6):
        with pair.carrying():
            sent = Request(prefill, prompt, sampling={"temperature": 1}, top_logprobs_num=1)
            [reply] = sent.send(prefill, decode).replies(decode)
        [([first], [logprob])] = sent.answer(prefill)
        assert reply["meta_info"]["output_token_logprobs"][0][:2] == [logprob, first]
        [[best, token, _]] = reply["meta_info"]["output_top_logprobs"][1]
        assert [([token], [best])] == same(single.complete([*prompt, first], tokens=1))
        firsts.add(first)
    assert len(firsts) > 1


def test_a_prefix_that_prefill_has_cached_is_sent_and_counted(pair, single):
    pair.complete(prefix := new_prompt(10 * PAGE))
    for prompt in prefix + new_prompt(3), prefix + new_prompt(2 * CHUNK):
        with pair.carrying():
            [reply] = pair.router.generate(prompt)
        assert reply["meta_info"]["cached_tokens"] == len(prefix)
        assert answer_of([reply]) == same(single.complete(prompt))


def test_a_batch_gets_an_answer_for_each_prompt(pair, single):
    prompts = [new_prompt(tokens) for tokens in (5, 200, 64, 33)]
    assert pair.complete(prompts) == same(single.complete(prompts))


def test_several_choices_are_asked_for_as_a_batch_since_sglang_refuses_n(pair, single):
    prompt = new_prompt(100)
    refusal = pair.router.http.post("/generate", json=request(prompt, sampling={"n": 3}))
    assert "n > 1" in refusal.text
    assert pair.complete([prompt] * 3) == same(single.complete(prompt) * 3)


def events(response):
    assert response.is_success, response.text
    *lines, last = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert last == "[DONE]"
    return [json.loads(line) for line in lines]


def test_an_answer_is_streamed(pair, single):
    prompt = new_prompt(100)
    with pair.carrying():
        replies = events(pair.router.post("/generate", **request(prompt, stream=True)))
    assert len(replies) > 1
    assert answer_of(replies[-1:]) == same(single.complete(prompt))


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_is_answered(pair, single, model, stream):
    def chat(endpoint):
        response = endpoint.post("/v1/chat/completions", **body)
        replies = events(response) if stream else [response.json()]
        parts = (choice["logprobs"] for each in replies for choice in each["choices"])
        rows = [row for part in parts if part for row in part["content"]]
        assert len(rows) == 6
        return [([row["token"] for row in rows], [row["logprob"] for row in rows])]

    body = {"model": str(model), "stream": stream, "logprobs": True, "ignore_eos": True}
    body |= {"messages": [{"role": "user", "content": text_of(new_prompt(100))}]}
    body |= {"max_tokens": 6, "temperature": 0}
    with pair.carrying():
        assert chat(pair.router) == same(chat(single))


def test_a_health_check_needs_no_peer(pair):
    for server in pair.prefill, pair.decode:
        before = server.outcomes("send"), server.outcomes("receive")
        assert server.http.get("/health_generate").is_success
        assert (server.outcomes("send"), server.outcomes("receive")) == before


def test_many_requests_at_once_get_their_own_answers(pair, single):
    """There are more than either server runs at once, and than its pages hold."""
    prefixes = [new_prompt(tokens) for tokens in (0, 40, 200)]
    prompts = [random.choice(prefixes) + new_prompt(random.randint(1, 300)) for _ in range(64)]
    before = pair.decode.outcomes("receive")
    with pair.carrying(), ThreadPoolExecutor(32) as clients:
        answers = [answer for [answer] in clients.map(pair.router.complete, prompts)]
    assert answers == same(single.complete(prompts))
    assert pair.decode.outcomes("receive") - before == {"ok": len(prompts)}


def rounded(value):
    """Match JSON data but for the last digits of its floats."""
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [rounded(each) for each in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def test_replies_equal_those_of_sglangs_nixl_back_end(pair, model, tmp_path):
    prefix = new_prompt(150)
    requests = [
        (prefix, {}),
        (prefix + new_prompt(20), {"top_logprobs_num": 5}),
        (new_prompt(100), {"logprob_start_len": 0, "top_logprobs_num": 2}),
        (new_prompt(30), {"return_logprob": False}),
        (new_prompt(30), {"tokens": 1}),
        ([new_prompt(70), new_prompt(7)], {}),
    ]

    def replies(router):
        all_ = [each for prompt, options in requests for each in router.generate(prompt, **options)]
        for reply in all_:
            for name in "id", "e2e_latency", "response_sent_to_client_ts":
                del reply["meta_info"][name]
        return all_

    with serving(tmp_path, model, backend="nixl") as nixl:
        expected = replies(nixl.router)
    with pair.carrying():
        assert replies(pair.router) == rounded(expected)
