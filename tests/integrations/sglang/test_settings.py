"""Servers with other settings: parallelism, page sizes, schedulers, caches and transports."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.sglang import real_model
from tests.integrations.sglang.probe import Rank
from tests.integrations.sglang.servers import (
    OVER_NIXL,
    PAGE,
    TOKEN_BYTES,
    Server,
    answer_of,
    routed,
    running,
    serving,
)
from tests.support.inference import new_prompt, same, until


def check_a_mix_of_requests(pair, single):
    prefix = new_prompt(100)
    prompts = [prefix, new_prompt(1), prefix + new_prompt(77), new_prompt(64), new_prompt(333)]
    for prompt in prompts:
        assert pair.complete(prompt) == same(single.complete(prompt))
    prompts.append(new_prompt(30))  # the others now come from a prefix cache
    assert pair.complete(prompts) == same(single.complete(prompts))


@pytest.mark.parametrize(
    "flags",
    [
        "--page-size 1",  # the default on a GPU
        "--page-size 1 --chunked-prefill-size -1",
        "--disable-overlap-schedule",
        "--disable-radix-cache",
        "--optimistic-prefill-attempts 1",
    ],
)
def test_a_setting_of_both_servers_changes_no_answer(tmp_path, model, single, flags):
    with serving(tmp_path, model, *flags.split()) as pair:
        check_a_mix_of_requests(pair, single)


@pytest.mark.parametrize(
    ("path", "environment"), [("nixl", OVER_NIXL), ("tcp", {"AKV_TRANSPORT": "tcp"})]
)
def test_the_paths_between_hosts_change_no_answer(tmp_path, model, single, path, environment):
    with serving(tmp_path, model, environment=environment) as pair:
        check_a_mix_of_requests(pair, single)
        assert [set(each.paths) for each in pair.decode.ask(Rank.statistics)] == [{path}]


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 1), (1, 2), (2, 2)])
def test_each_rank_gets_its_own_heads(tmp_path, model, single, prefill_tp, decode_tp):
    prefill = Server(tmp_path / "prefill.log", model, "prefill", tp=prefill_tp)
    decode = Server(tmp_path / "decode.log", model, "decode", tp=decode_tp)
    with running(prefill, decode), routed(prefill, decode) as pair:
        pair.complete(new_prompt(10 * PAGE))
        for server, kind in (prefill, "send"), (decode, "receive"):
            moved = [each.bytes[kind] for each in server.ask(Rank.statistics)]
            assert moved == [10 * PAGE * TOKEN_BYTES // server.ranks] * server.ranks
        check_a_mix_of_requests(pair, single)


@pytest.mark.parametrize("page", [1, PAGE])
def test_a_prefix_that_decode_has_cached_is_not_sent_again(tmp_path, model, single, page):
    flags = "--page-size", str(page)
    prefill = Server(tmp_path / "prefill.log", model, "prefill", *flags)
    flags += ("--disaggregation-decode-enable-radix-cache",)
    decode = Server(tmp_path / "decode.log", model, "decode", *flags)
    with running(prefill, decode), routed(prefill, decode) as pair:
        pair.complete(prefix := new_prompt(10 * PAGE))
        for prefill_has_it in True, False:
            if not prefill_has_it:
                prefill.wipe()
            prompt, received = prefix + new_prompt(3 * PAGE), decode.moved_bytes("receive")
            assert pair.complete(prompt) == same(single.complete(prompt))
            assert decode.moved_bytes("receive") - received == 3 * PAGE * TOKEN_BYTES
        # Decode has every page of this one, but still needs the first token.
        receives = decode.outcomes("receive")
        assert pair.router.complete(prefix) == same(single.complete(prefix))
        assert decode.outcomes("receive") - receives == {"ok": 1}
        check_a_mix_of_requests(pair, single)


def test_requests_that_decode_retracts_get_their_answers(tmp_path, model, single):
    """Their prompts fit decode's pages together, but their answers do not."""
    small = "--max-total-tokens", "512", "--num-reserved-decode-tokens", "1"
    prefill = Server(tmp_path / "prefill.log", model, "prefill")
    decode = Server(tmp_path / "decode.log", model, "decode", *small)
    prompts = [new_prompt(40) for _ in range(10)]
    with running(prefill, decode), routed(prefill, decode) as pair, pair.carrying():
        replies = pair.router.generate(prompts, tokens=100)
    assert sum(each["meta_info"]["num_retractions"] for each in replies) > 0
    assert answer_of(replies) == same(single.complete(prompts, tokens=100))


def test_the_router_spreads_requests_over_several_servers_of_each_role(tmp_path, model, single):
    prefills, decodes = (
        [Server(tmp_path / f"{role}-{number}.log", model, role) for number in range(2)]
        for role in ("prefill", "decode")
    )
    more = ["--prefill", prefills[1].url, str(prefills[1].bootstrap_port)]
    more += ["--decode", decodes[1].url, "--policy", "random"]
    prompts = [new_prompt(100) for _ in range(80)]
    with running(*prefills, *decodes), routed(prefills[0], decodes[0], *more) as pair:
        until(lambda: pair.router.http.get("/readiness").json()["healthy_workers"] == 4)
        with ThreadPoolExecutor(8) as clients:
            answers = [answer for [answer] in clients.map(pair.router.complete, prompts)]
        assert answers == same(single.complete(prompts))
        for server in *prefills, *decodes:
            until(server.is_empty)
            assert [each.peers for each in server.ask(Rank.statistics)] == [2]


def test_a_trained_model_is_served_by_the_commands_that_a_user_runs(tmp_path):
    """These servers fork nothing, and they warm up and answer health checks as SGLang's do."""
    folder = real_model.folder()
    question = "The tide turns twice a day, and the ferry waits for it. " * 8 + "What waits?"
    body = {"model": folder, "messages": [{"role": "user", "content": question}]}
    body |= {"max_tokens": 12, "temperature": 0, "logprobs": True}

    def chat(endpoint):
        [choice] = endpoint.post("/v1/chat/completions", **body).json()["choices"]
        rows = choice["logprobs"]["content"]
        return [([row["token"] for row in rows], [row["logprob"] for row in rows])]

    with running(Server(tmp_path / "single.log", folder)) as [single]:
        expected = chat(single)
    with serving(tmp_path, folder, fresh=True) as pair, pair.carrying():
        assert chat(pair.router) == same(expected)
