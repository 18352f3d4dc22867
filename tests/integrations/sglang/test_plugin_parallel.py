"""Pipeline stages and data-parallel ranks."""

import asyncio
import base64
import multiprocessing
import pickle  # noqa: TID251  (it is how SGLang takes tensors)
import time

import pytest

from tests.integrations.sglang.by_hand import Request, retracted
from tests.integrations.sglang.probe import Rank
from tests.integrations.sglang.servers import (
    HOST,
    OVER_NIXL,
    Server,
    request,
    routed,
    running,
    save_model,
)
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
    from akv.transfers.table import TransferRecord

    def release(record, real=TransferRecord.release):
        if rank.withholds:
            asyncio.get_running_loop().call_later(0.05, record.release)
        else:
            TransferRecord.release = real
            real(record)

    rank.withholds, TransferRecord.release = True, release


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


@pytest.fixture(scope="module")
def qwen(logs):
    return save_model(logs / "qwen", "qwen3")


@pytest.fixture(scope="module")
def qwen_single(logs, qwen):
    with running(Server(logs / "qwen.log", qwen)) as [server]:
        yield server


@pytest.fixture(scope="module", params=["follow_bootstrap_room", "round_robin"])
def replicated(request, logs, qwen):
    """Prefill has two data-parallel ranks. If they follow the room, so has decode."""
    method, flags = request.param, ["--enable-dp-lm-head", "--attn-dp-size", "2"]

    def server(role, *flags, tp):
        log = logs / f"{method}-{role}.log"
        return Server(log, qwen, role, *flags, tp=tp, prepare=allow_data_parallelism)

    prefill = server("prefill", *flags, "--load-balance-method", method, tp=2)
    decode = server("decode", tp=1) if method == "round_robin" else server("decode", *flags, tp=2)
    with running(prefill, decode), routed(prefill, decode) as pair:
        yield pair


def test_decode_finds_the_data_parallel_rank_that_has_its_room(replicated, qwen_single):
    prompts = [new_prompt(70) for _ in range(4)]
    assert replicated.complete(prompts) == same(qwen_single.complete(prompts))
    while not all(each.bytes.get("send") for each in replicated.prefill.ask(Rank.statistics)):
        assert replicated.complete(prompts) == same(qwen_single.complete(prompts))


def test_a_request_with_no_room_stops_no_data_parallel_server(replicated, qwen_single):
    """SGLang itself checks for a room only if the request is in no session."""
    prefill, decode, _ = replicated
    replicated.complete(prompt := new_prompt(20))  # so that decode knows prefill's ranks
    for server in prefill, decode:
        session = server.post("/open_session", capacity_of_str_len=100).json()
        body = request(prompt, session_params={"id": session}, bootstrap_host=HOST)
        body["bootstrap_port"] = prefill.bootstrap_port
        assert "bootstrap_room must be" in server.http.post("/generate", json=body).text
        server.post("/close_session", session_id=session)
    assert replicated.complete(prompt) == same(qwen_single.complete(prompt))


def test_a_retracted_request_is_recomputed_by_the_rank_that_decode_asks(replicated, qwen_single):
    prefill, decode, _ = replicated
    sent = retracted(prefill, decode, new_prompt(40))
    decode.post("/flush_cache")  # it waits for the retraction
    decode.post("/continue_generation")
    assert sent.failure(decode, seconds=30) is None
    assert sent.answer(decode) == same(qwen_single.complete(sent.prompt, tokens=100))
