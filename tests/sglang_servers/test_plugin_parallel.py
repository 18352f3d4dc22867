"""Pipeline stages and data-parallel ranks."""

import asyncio
import base64
import multiprocessing
import pickle  # noqa: TID251  (it is how SGLang takes tensors)
import time
from functools import partial

import pytest

from tests.sglang_servers.by_hand import Request
from tests.sglang_servers.probe import Rank
from tests.sglang_servers.servers import OVER_NIXL, Server, routed, running, save_model
from tests.support.inference import new_prompt, same, until

TWO_STAGES = "--tp-size", "1", "--pp-size", "2"


@pytest.fixture(scope="module")
def staged(logs, model):
    """akv is told to wait for a write, where by default it would revoke it after a second."""
    options = {"tp": 2, "environment": OVER_NIXL | {"AKV_FENCE_TIMEOUT": "600"}}
    prefill = Server(logs / "prefill.log", model, "prefill", *TWO_STAGES, gated=True, **options)
    decode = Server(logs / "decode.log", model, "decode", **options)
    with running(prefill, decode), routed(prefill, decode) as pair:
        yield pair


def test_pipeline_stages_fill_tensor_parallel_ranks(staged, single):
    prompts = [new_prompt(tokens) for tokens in (5, 64, 150)]
    assert staged.complete(prompts) == same(single.complete(prompts))
    assert staged.prefill.outcomes("send") == {"ok": 6}


@pytest.mark.parametrize("aborted", [False, True])
def test_a_later_stage_keeps_its_pages_until_its_own_write_has_ended(staged, single, aborted):
    prefill, decode, _ = staged
    prefill.ask_rank(1, Rank.shut_gate)
    sent = Request(prefill, new_prompt(50)).send(prefill, decode)
    until(lambda: prefill.ask_rank(1, Rank.has_stalled_write))
    if aborted:
        sent.abort(decode)
        assert sent.failure(decode)
    time.sleep(2)  # for SGLang to free the pages, if it were going to
    assert prefill.ask_rank(1, Rank.used_tokens) >= len(sent.prompt)
    prefill.ask_rank(1, Rank.open_gate)
    if not aborted:
        assert sent.answer(decode) == same(single.complete(sent.prompt))
    until(staged.is_empty)


def withhold_releases(rank):
    """As if decode's last message were slow to reach this stage."""
    from akv.runtime.ledger import Ledger

    def release(ledger, number, real=Ledger.release):
        if rank.withholds:
            asyncio.get_running_loop().call_later(0.05, ledger.release, number)
        else:
            Ledger.release = real
            real(ledger, number)

    rank.withholds, Ledger.release = True, release


def test_a_later_stage_keeps_its_pages_after_the_first_has_succeeded(staged, single):
    prefill, decode, _ = staged
    prefill.ask_rank(1, withhold_releases)
    sent = Request(prefill, new_prompt(50)).send(prefill, decode)
    assert sent.answer(decode) == same(single.complete(sent.prompt))
    until(lambda: not prefill.ask_rank(0, Rank.used_tokens))
    time.sleep(2)
    held = prefill.ask_rank(1, Rank.used_tokens)
    prefill.ask_rank(1, setattr, "withholds", False)
    assert held >= len(sent.prompt)
    until(staged.is_empty)


def test_pipeline_stages_receive(staged, single, tmp_path, model):
    options = {"tp": 2, "environment": OVER_NIXL}
    with running(Server(tmp_path / "log", model, "decode", *TWO_STAGES, **options)) as [decode]:
        sent = Request(staged.prefill, new_prompt(150)).send(staged.prefill, decode)
        assert sent.answer(decode) == same(single.complete(sent.prompt))
        until(decode.is_empty)


def test_pipeline_stages_keep_their_name_after_a_mistyped_path(staged, single, tmp_path):
    body = {"model_path": str(tmp_path / "mistyped")}
    assert not staged.prefill.http.post("/update_weights_from_disk", json=body).is_success
    assert staged.complete(prompt := new_prompt(40)) == same(single.complete(prompt))


def test_a_version_pairs_pipeline_stages_with_a_server_that_sees_no_change(staged, single):
    for version in "1", "2":
        for server in staged.prefill, staged.decode:
            server.post("/begin_weight_update")
            server.post("/end_weight_update")
            server.post("/update_weight_version", new_version=version)
        assert staged.complete(prompt := new_prompt(40)) == same(single.complete(prompt))
    for server in staged.prefill, staged.decode:
        payloads = [base64.b64encode(pickle.dumps([])).decode()] * server.ranks
        server.post("/begin_weight_update")
        server.post(
            "/update_weights_from_tensor", serialized_named_tensors=payloads, weight_version="3"
        )
        server.post("/end_weight_update")
    assert staged.complete(prompt := new_prompt(40)) == same(single.complete(prompt))


def allow_data_parallelism():
    """The attention of a CPU lacks a constant for padding. Forking spares each rank its imports."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.managers import data_parallel_controller

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    data_parallel_controller.mp = multiprocessing.get_context("fork")


@pytest.mark.parametrize(("method", "decodes"), [("follow_bootstrap_room", 2), ("round_robin", 1)])
def test_decode_finds_the_data_parallel_rank_that_has_its_room(tmp_path, method, decodes):
    model = save_model(tmp_path / "model", "qwen3")
    server = partial(Server, prepare=allow_data_parallelism)
    flags = "--enable-dp-lm-head", "--attn-dp-size", "2", "--load-balance-method", method
    prefill = server(tmp_path / "prefill.log", model, "prefill", *flags, tp=2)
    flags = ["--enable-dp-lm-head", "--attn-dp-size", "2"] if decodes > 1 else []
    decode = server(tmp_path / "decode.log", model, "decode", *flags, tp=decodes)
    with running(prefill, decode, single := Server(tmp_path / "single.log", model)):
        prompts = [new_prompt(70) for _ in range(4)]
        with routed(prefill, decode) as pair:
            while not all(each.bytes.get("send") for each in prefill.ask(Rank.statistics)):
                assert pair.complete(prompts) == same(single.complete(prompts))
