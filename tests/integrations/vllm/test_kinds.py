"""Each kind of cache, between real servers that lay it out differently, against a single server."""

import json

import pytest

from tests.integrations.vllm import models
from tests.integrations.vllm.servers import BLOCK, Server, connector, route, running, tiny_model
from tests.support.inference import new_prompt, same, until

pytestmark = pytest.mark.timeout(900)

# Around the ends of blocks, of the window and of a chunk of prefill.
LENGTHS = 2, BLOCK + 1, models.WINDOW + 2, 2 * BLOCK, 230
TOKEN_MAJOR = {"VLLM_KV_CACHE_LAYOUT": "LBNHC"}
BLOCK_MAJOR = {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}
DCP = "-tp", 2, "--decode-context-parallel-size", 2


def one_head():
    return tiny_model(num_key_value_heads=1)


def server(log, model, *flags, transfer=True):
    """A mapping among `flags` is the environment."""
    environment = next((each for each in flags if isinstance(each, dict)), None)
    flags = [each for each in flags if each is not environment]
    transfer = connector() if transfer else None
    return Server(log, transfer, *flags, model=model, environment=environment)


def check_hand_offs(single, prefill, decode):
    for length in LENGTHS:
        prompt, before = new_prompt(length), decode.loaded
        assert route(prefill, decode, prompt) == same(single.complete(prompt)), length
        assert decode.loaded - before == length - 1
    # Decode has the start of this one in its prefix cache, and must keep that as it is.
    longer, before = prompt + new_prompt(70), decode.loaded
    assert route(prefill, decode, longer) == same(single.complete(longer))
    assert 0 < decode.loaded - before < len(prompt)
    assert decode.complete(prompt) == same(single.complete(prompt))
    assert not decode.failures
    until(lambda: prefill.is_empty() and decode.is_empty())


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        pytest.param(models.windows, [], ["--block-size", 16, TOKEN_MAJOR], id="windows"),
        pytest.param(models.mla, ["--block-size", 16], ["-tp", 2], id="mla"),
        pytest.param(
            models.short_convolution,
            [],
            ["-tp", 2],
            id="short convolution",
            marks=pytest.mark.every_release,
        ),
        pytest.param(
            models.mamba,
            ["--enable-prefix-caching"],
            ["--enable-prefix-caching", "-tp", 2, {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}],
            id="mamba",
        ),
        pytest.param(one_head, ["--block-size", 48, BLOCK_MAJOR], DCP, id="context parallelism"),
    ],
)
def test_unlike_servers_prefill_for_each_other(tmp_path, model, first, second):
    with running(
        server(tmp_path / "single", model(), transfer=False),
        server(tmp_path / "first", model(), *first),
        server(tmp_path / "second", model(), *second),
    ) as (single, one, other):
        check_hand_offs(single, one, other)
        check_hand_offs(single, other, one)


def test_a_drafter_on_one_side_only(tmp_path, single, prefill):

    drafter = {"method": "draft_model", "model": str(tiny_model()), "num_speculative_tokens": 2}
    flags = "--speculative-config", json.dumps(drafter)
    with running(server(tmp_path / "decode", tiny_model(), *flags)) as (decode,):
        for source, destination in (prefill, decode), (decode, prefill):
            prompt = new_prompt(70)
            with destination.loading(69):
                assert route(source, destination, prompt) == same(single.complete(prompt))
        assert decode.metric("spec_decode_num_draft_tokens_total") > 0
