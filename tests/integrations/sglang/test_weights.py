"""A cache is never decoded with other weights than those that computed it."""

import pytest

from tests.integrations.sglang.by_hand import Request, check_recomputed, retracted, stalled
from tests.integrations.sglang.probe import Rank
from tests.integrations.sglang.servers import (
    CHUNK,
    ROLES,
    Server,
    routed,
    running,
    save_model,
    serving,
)
from tests.support.inference import new_prompt, same, until


@pytest.fixture(scope="module")
def new_model(logs):
    return save_model(logs / "new", seed=1)


@pytest.fixture(scope="module")
def new_single(logs, new_model):
    with running(Server(logs / "single.log", new_model)) as [server]:
        yield server


@pytest.fixture
def pair(tmp_path, model):
    with serving(tmp_path, model, gated=True) as pair:
        yield pair
        until(pair.is_empty)


def update(server, folder, **options):
    server.post("/update_weights_from_disk", model_path=str(folder), **options)


@pytest.mark.parametrize("roles", [ROLES, ROLES[::-1]], ids="-then-".join)
def test_requests_fail_until_both_servers_have_the_new_weights(
    pair, single, new_model, new_single, roles
):
    first, second = (getattr(pair, role) for role in roles)
    prompt = new_prompt(100)
    assert pair.complete(prompt) == same(single.complete(prompt))
    update(first, new_model)
    sent = Request(pair.prefill, prompt).send(first, second)
    assert "TicketMismatchError" in sent.failure(pair.decode)
    assert sent.failure(pair.prefill)
    until(pair.is_empty)
    update(second, new_model)
    assert pair.complete(prompt) == same(new_single.complete(prompt))
    assert new_single.complete(prompt) != same(single.complete(prompt))


@pytest.mark.parametrize("role", ROLES)
def test_a_server_that_starts_with_the_new_weights_pairs_with_an_updated_one(
    tmp_path, model, new_model, new_single, role
):
    models = dict.fromkeys(ROLES, new_model) | {role: model}
    servers = [Server(tmp_path / f"{each}.log", models[each], each) for each in ROLES]
    with running(*servers), routed(*servers) as pair:
        update(getattr(pair, role), new_model)
        prompt = new_prompt(100)
        assert pair.complete(prompt) == same(new_single.complete(prompt))


def test_a_cache_that_was_on_its_way_during_an_update_is_not_decoded(pair, new_model, new_single):
    prefill, decode, _ = pair
    sent = stalled(prefill, decode)
    for server in prefill, decode:
        server.post("/pause_generation", mode="retract")
        update(server, new_model, flush_cache=False)  # SGLang cannot flush with a request open
    for server in prefill, decode:
        server.post("/continue_generation")
    prefill.ask(Rank.open_gate)
    assert sent.failure(decode)
    prompt = new_prompt(100)
    assert pair.complete(prompt) == same(new_single.complete(prompt))


def test_a_request_that_is_retracted_for_an_update_is_prefilled_again(pair, new_model, new_single):
    prefill, decode, _ = pair
    sent = retracted(prefill, decode, new_prompt(CHUNK + 9))
    for server in prefill, decode:
        update(server, new_model, weight_version="new")
    with pair.carrying():
        decode.post("/continue_generation")
        check_recomputed(sent, decode, new_single)
