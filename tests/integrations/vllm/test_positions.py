"""KV that depends on more than its request says is shared with no other request."""

from tests.integrations.vllm.servers import BLOCK, FOR_PREFILL, connector
from tests.support.inference import new_prompt, same, until

TOKENS = 2 * BLOCK + 5


def test_positions_that_a_client_has_shifted_reach_no_cache_store_or_peer(single, start, tmp_path):
    server, prompt = (
        start("server", connector(stores=[str(tmp_path / "store")])),
        new_prompt(TOKENS),
    )
    shifted = server.post(prompt, FOR_PREFILL | {"mrope_position_delta": 1000}, max_tokens=1)
    assert "akv_ticket" not in shifted.json()["kv_transfer_params"]
    with server.loading(0):
        assert server.complete(prompt) == same(single.complete(prompt))
    until(lambda: server.metric("prefix_cache_queries_total") >= 2 * TOKENS)
    assert server.metric("prefix_cache_hits_total") == 0
