"""A client can send decode any `kv_transfer_params`. These tests play the router, to alter them."""

import pytest

from tests.support.inference import new_prompt, same


def test_a_ticket_serves_no_other_prompt_or_salt(single, prefill, decode):
    prompt, other = new_prompt(70), new_prompt(70)
    with decode.loading(0):
        assert decode.complete(other, prefill.prefill(prompt)) == same(single.complete(other))
        salted = decode.complete(prompt, prefill.prefill(prompt), cache_salt="tenant")
        assert salted == same(single.complete(prompt))


@pytest.mark.parametrize(
    "change",
    [
        lambda ticket: None,
        lambda ticket: "ticket",
        lambda ticket: ticket | {"tokens": -1},
        lambda ticket: ticket | {"tokens": 10**9},
        lambda ticket: ticket | {"source": "nowhere"},
        lambda ticket: ticket | {"source": []},
        lambda ticket: ticket | {"key": "k" * 1000},
        lambda ticket: ticket | {"content": ["a"]},
    ],
)
def test_malformed_parameters_are_computed_locally(single, prefill, decode, change):
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    bad = params | {"akv_ticket": change(params["akv_ticket"])}
    with decode.loading(0):
        assert decode.complete(prompt, bad) == same(single.complete(prompt))
    decode.post([5], params)  # which declines the real ticket
