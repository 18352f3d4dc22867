"""Tiny models with random weights. A request with a salt of its own shows the right answer."""

import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.vllm_servers.servers import (
    BLOCK,
    MODEL,
    Server,
    connector,
    new_prompt,
    route,
    running,
    same,
    until,
)

pytestmark = pytest.mark.timeout(1800)

WINDOW = 64
SIZES = {
    "vocab_size": 50257,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


def save(config, path):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path


def serve(folder, model, *flags, **options):
    """Yield a prefill and a decode server. `flags` are for decode."""
    common = {"model": model, "mebibytes": 16}
    with running(
        Server(folder / "prefill", connector(**options), "--tokenizer", MODEL, **common),
        Server(folder / "decode", connector(**options), "--tokenizer", MODEL, *flags, **common),
    ) as servers:
        yield servers


def alone(server, prompt):
    return same(server.complete(prompt, cache_salt=secrets.token_hex(8)))


def check_hand_offs(prefill, decode, lengths):
    prompts, loaded = list(map(new_prompt, lengths)), decode.loaded
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: route(prefill, decode, prompt), prompts))
    assert answers == [alone(prefill, prompt) for prompt in prompts]
    assert decode.loaded - loaded == sum(lengths) - len(lengths)


@pytest.fixture(autouse=True)
def no_block_leaks(servers):
    yield
    for server in servers:
        until(server.is_empty)


class TestSlidingWindows:
    """One rank prefills and two decode. They share a store."""

    @pytest.fixture(scope="class")
    @classmethod
    def store(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("store")

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, tmp_path_factory, store):
        folder, kinds = tmp_path_factory.mktemp("windows"), ["sliding_attention", "full_attention"]
        config = transformers.Gemma3TextConfig(
            **SIZES, head_dim=32, sliding_window=WINDOW, layer_types=kinds * 2
        )
        model = save(config, folder / "model")
        yield from serve(folder, model, "--tensor-parallel-size", "2", stores=[str(store)])

    @staticmethod
    def publish(server, store, prompt, **options):
        """Return the prompt's entries: one for each block, head and group."""

        def entries():
            return set(store.glob("akv-store/entries/*")) - before

        before = set()
        until(server.is_empty)
        before = entries()
        answer = server.complete(prompt, **options)
        until(lambda: len(entries()) >= len(prompt) // BLOCK * 4)
        return same(answer), entries()

    @pytest.mark.parametrize("direction", [1, -1])
    def test_a_prefix_from_one_server_serves_another(self, servers, store, direction):
        (writer, reader), prompt = servers[::direction], new_prompt(450)
        expected, _ = self.publish(writer, store, prompt)
        branch, loaded = prompt[:300] + new_prompt(20), reader.loaded
        assert reader.complete(branch) == alone(writer, branch)
        assert reader.loaded - loaded == 288
        assert reader.complete(prompt) == expected
        assert reader.loaded - loaded == 448

    def test_a_salt_keeps_prefixes_apart(self, servers, store):
        (writer, reader), prompt = servers, new_prompt(100)
        expected, _ = self.publish(writer, store, prompt, cache_salt="ours")
        loaded = reader.loaded
        assert reader.complete(prompt, cache_salt="theirs") == expected
        assert reader.loaded == loaded
        assert reader.complete(prompt, cache_salt="ours") == expected
        assert reader.loaded - loaded == 96

    def test_damaged_entries_are_recomputed_even_where_failed_loads_fail(self, servers, store):
        (writer, reader), prompt = servers, new_prompt(200)
        expected, entries = self.publish(writer, store, prompt)
        for entry in entries:
            entry.write_bytes(entry.read_bytes()[:-8] + b"damaged!")
        loaded = reader.loaded
        assert reader.complete(prompt) == expected
        assert reader.loaded - loaded == 192

    def test_hand_offs_around_the_windows_edge(self, servers):
        check_hand_offs(*servers, [2, 63, 64, 65, 94, 95, 96, 97, 127, 128, 300, 450])

    def test_a_hand_off_after_a_local_hit(self, servers):
        (prefill, decode), head = servers, new_prompt(4 * BLOCK + 1)
        route(prefill, decode, head)
        prompt, loaded = head + new_prompt(20), decode.loaded
        assert route(prefill, decode, prompt) == alone(prefill, prompt)
        assert decode.loaded - loaded == 20

    def test_a_store_that_has_gone_fails_no_request(self, servers, store):
        (writer, reader), prompt = servers, new_prompt(100)
        expected, _ = self.publish(writer, store, prompt)
        shutil.rmtree(store)
        assert reader.complete(prompt) == expected


class TestRecurrentState:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("state")
        config = transformers.Lfm2Config(
            **SIZES, conv_dim=128, block_dim=128, layer_types=["conv", "full_attention"] * 2
        )
        yield from serve(folder, save(config, folder / "model"))

    @staticmethod
    def continued(server, head):
        """Return a prompt that ends in a token of the server's own, and how the server goes on.

        Decode takes a prompt's last token through the decode kernel, and so must the reference: in
        the CPU build, this model's prefill and decode kernels disagree even with no connector.
        """
        ((tokens, logprobs),) = server.complete(head, max_tokens=7, cache_salt=secrets.token_hex(8))
        return [*head, tokens[0]], same([(tokens[1:], logprobs[1:])])

    @pytest.mark.parametrize("tokens", [1, 31, 32, 33, 100, 450])
    def test_a_hand_off(self, servers, tokens):
        (prefill, decode), loaded = servers, servers[1].loaded
        prompt, expected = self.continued(prefill, new_prompt(tokens))
        assert route(prefill, decode, prompt) == expected
        assert decode.loaded - loaded == tokens

    def test_a_hand_off_after_a_local_hit(self, servers):
        (prefill, decode), head = servers, new_prompt(4 * BLOCK)
        for server in servers:
            server.complete([*head, 5])
        (prompt, expected), loaded = self.continued(prefill, head + new_prompt(20)), decode.loaded
        assert route(prefill, decode, prompt) == expected
        assert decode.loaded - loaded == 20

    def test_a_state_that_arrived_at_a_block_boundary_serves_later_prompts(self, servers):
        """The reference is prefill's own hit, because this model's answer moves with its chunks."""
        (prefill, decode), head = servers, new_prompt(4 * BLOCK)
        route(prefill, decode, [*head, 5])
        prompt, hits = head + new_prompt(20), decode.metric("prefix_cache_hits_total")
        assert decode.complete(prompt) == same(prefill.complete(prompt))
        assert decode.metric("prefix_cache_hits_total") - hits == len(head)
