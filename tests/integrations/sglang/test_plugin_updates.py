"""Weights that are updated in memory, as a trainer does it, have no checkpoint to be known by."""

import base64
import pickle  # noqa: TID251  (it is how SGLang takes tensors)
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations.sglang.by_hand import Request, check_recomputed, retracted
from tests.integrations.sglang.servers import Server, running, save_model
from tests.support.inference import new_prompt, same, until

KEYS = "model.layers.0.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def servers(logs, model):
    with running(
        Server(logs / "prefill.log", model, "prefill", "--grammar-backend", "xgrammar"),
        Server(logs / "decode.log", model, "decode", "--disaggregation-decode-enable-radix-cache"),
        Server(logs / "split.log", model, "decode", tp=2),
        Server(logs / "single.log", model),
    ) as servers:
        yield servers
        until(lambda: all(server.is_empty() for server in servers))


@pytest.fixture(scope="module")
def keys(model):
    return load_file(model / "model.safetensors")[KEYS]


def update(tensor, *servers, end=True, idle=True, **options):
    payload = base64.b64encode(pickle.dumps([(KEYS, tensor)])).decode()
    for server in servers:
        if idle:
            until(server.is_empty)
        server.post("/begin_weight_update")
        payloads = [payload] * server.ranks
        server.post("/update_weights_from_tensor", serialized_named_tensors=payloads, **options)
        if end:
            server.post("/end_weight_update")


def failure(prefill, decode):
    sent = Request(prefill, new_prompt(40)).send(prefill, decode)
    assert sent.failure(prefill)
    return sent.failure(decode)


def check_answer(prefill, decode, single, prompt=None):
    sent = Request(prefill, prompt or new_prompt(40)).send(prefill, decode)
    assert sent.answer(decode) == same(single.complete(sent.prompt))


def test_servers_that_are_split_alike_pair_exactly_while_their_parameters_are_equal(servers, keys):
    prefill, decode, _, single = servers
    first, second = torch.randn_like(keys), torch.randn_like(keys)
    update(first, prefill, single)
    assert "TicketMismatchError" in failure(prefill, decode)
    update(second, decode)  # each has now had one update
    assert "TicketMismatchError" in failure(prefill, decode)
    update(first, decode)
    check_answer(prefill, decode, single)


def test_a_version_lets_servers_that_are_split_differently_pair_until_the_next_update(
    servers, keys
):
    prefill, _, split, single = servers
    update(torch.randn_like(keys), prefill, split, single, weight_version="step 1")
    check_answer(prefill, split, single)
    later = torch.randn_like(keys)
    update(later, prefill, single)  # SGLang still calls these "step 1"
    sent = Request(prefill, new_prompt(40)).send(prefill, split)
    assert re.search("content tag is .*parameters.*step 1", sent.failure(prefill))
    assert sent.failure(split)  # its first rank answers, and may know only that another has failed
    update(later, split)
    for server in prefill, split:
        server.post("/update_weight_version", new_version="step 2")
    check_answer(prefill, split, single)


def test_weights_that_return_to_the_checkpoints_are_known_by_it_again(servers, keys):
    prefill, _, split, single = servers
    update(torch.randn_like(keys), prefill)
    update(keys, prefill, split, single)
    check_answer(prefill, split, single)


def test_nothing_is_received_in_the_middle_of_an_update(servers, keys):
    prefill, decode, _, single = servers
    update(keys, prefill, decode, single)
    update(torch.randn_like(keys), decode, end=False)
    assert "being updated" in failure(prefill, decode)
    decode.post("/end_weight_update")


def test_an_update_that_fails_and_changes_nothing_stops_no_request(servers, keys, tmp_path):
    prefill, decode, _, single = servers
    update(keys, prefill, decode, single)
    response = prefill.http.post("/update_weights_from_disk", json={"model_path": str(tmp_path)})
    assert not response.is_success
    check_answer(prefill, decode, single)


def test_prefixes_of_old_weights_are_not_used_after_an_update_that_does_not_flush(servers, keys):
    prefill, decode, _, single = servers
    update(keys, prefill, decode, single)
    check_answer(prefill, decode, single, prompt := new_prompt(100))
    for _ in range(2):
        update(new := torch.randn_like(keys), prefill, decode, flush_cache=False)
        update(new, single)
        check_answer(prefill, decode, single, prompt)
    [reply] = Request(prefill, prompt).send(prefill, decode).replies(decode)
    assert reply["meta_info"]["cached_tokens"]  # those of the new weights are


def test_a_retracted_request_does_not_take_up_its_old_prefix_again(servers, keys):
    prefill, decode, _, single = servers
    update(keys, prefill, decode, single)
    sent = retracted(prefill, decode, new_prompt(100))
    new = torch.randn_like(keys)
    update(new, prefill, decode, flush_cache=False, weight_version="after a retraction")
    update(new, single)
    decode.post("/continue_generation")
    check_recomputed(sent, decode, single)


def hold_grammars(rank):
    """As if they were slow to compile."""
    rank.scheduler.grammar_manager.get_ready_grammar_requests = list


def release_grammars(rank):
    del rank.scheduler.grammar_manager.get_ready_grammar_requests


def test_a_request_whose_grammar_compiles_during_an_update_sends_no_old_prefix(servers, keys):
    prefill, *_ = servers
    update(keys, prefill)
    prefill.ask(hold_grammars)
    sent = Request(prefill, new_prompt(100), sampling={"regex": "w1+"}).send(prefill)
    until(lambda: not prefill.is_empty())
    prefill.post("/pause_generation", mode="in_place")
    update(torch.randn_like(keys), prefill, idle=False, flush_cache=False)
    prefill.post("/continue_generation")
    prefill.ask(release_grammars)
    assert "its prefix may be older" in sent.failure(prefill, seconds=30)


def claim_flexkv(_, enabled):
    """FlexKV itself needs a GPU."""
    from sglang.srt.runtime_context import get_context

    get_context().override("test", enable_flexkv=enabled)


def test_a_server_with_flexkv_fails_requests_once_its_weights_have_changed(servers, keys):
    prefill, decode, _, _ = servers
    update(torch.randn_like(keys), prefill, decode)
    for server, other in (prefill, decode), (decode, prefill):
        server.ask(claim_flexkv, True)
        sent = Request(prefill, new_prompt(40)).send(prefill, decode)
        failures = sent.failure(server), sent.failure(other)
        server.ask(claim_flexkv, False)
        assert all(failures)
        assert "FlexKV" in failures[0]


def test_a_server_that_starts_with_dummy_weights_pairs_once_it_has_loaded_the_real_ones(
    servers, keys, model, tmp_path
):
    _, _, split, single = servers
    update(keys, split, single)
    dummy = Server(tmp_path / "prefill.log", model, "prefill", "--load-format", "dummy")
    with running(dummy):
        assert failure(dummy, split)
        dummy.post("/update_weights_from_disk", model_path=str(model), load_format="auto")
        check_answer(dummy, split, single)


def test_a_checkpoint_is_known_even_if_the_flush_after_it_is_refused(servers, model, tmp_path):
    prefill, _, split, single = servers
    for server in prefill, split, single:
        server.post("/update_weights_from_disk", model_path=str(model))
    check_answer(prefill, split, single, prompt := new_prompt(100))
    other = str(save_model(tmp_path / "other", seed=1))
    for server in split, single:
        server.post("/update_weights_from_disk", model_path=other)
    waiting = Request(prefill, new_prompt(20)).send(prefill)
    until(lambda: not prefill.is_empty())
    prefill.post("/pause_generation", mode="in_place")
    response = prefill.http.post("/update_weights_from_disk", json={"model_path": other})
    assert "not flushed" in response.text
    prefill.post("/continue_generation")
    assert "weights changed" in waiting.failure(prefill)
    check_answer(prefill, split, single, prompt)
    for server in prefill, split, single:
        until(server.is_empty)
        server.post("/update_weights_from_disk", model_path=str(model))


def misname_checkpoints(rank):
    """As when a loader reads other bytes than those that SGLang's config names."""
    from akv.integrations.sglang import weights

    scope = weights.scope_of(rank.scheduler)
    weights.scope_of = lambda _: scope


def test_a_checkpoints_name_does_not_outlive_its_parameters(servers, keys, model, tmp_path):
    _, decode, _, _ = servers
    update(keys, decode)
    with running(Server(tmp_path / "prefill.log", model, "prefill")) as [prefill]:
        prefill.ask(misname_checkpoints)
        other = save_model(tmp_path / "other", seed=1)
        prefill.post("/update_weights_from_disk", model_path=str(other))
        assert "TicketMismatchError" in failure(prefill, decode)
