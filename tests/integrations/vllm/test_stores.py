"""Servers publish prompts to a directory, and fetch them from it."""

import shutil

import pytest

from tests.integrations.vllm.servers import BLOCK, Server, connector, running, tiny_model
from tests.support.inference import new_prompt, same, until


def entries_in(store):
    return set(store.glob("akv-store/entries/*"))


def publish(server, store, prompt, count, **options):
    """Have `server` compute a prompt that makes `count` entries. Return its answer and those."""
    until(server.is_empty)
    before = entries_in(store)
    answer = server.complete(prompt, **options)
    until(lambda: len(entries_in(store) - before) >= count)
    return same(answer), entries_in(store) - before


def damage(entries):
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-8] + b"damaged!")


class TestWithSlidingWindows:
    """A server with one rank and a server with two share a store."""

    @pytest.fixture(scope="class")
    @classmethod
    def store(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("store")

    @pytest.fixture(scope="class")
    @classmethod
    def everyone(cls, tmp_path_factory, store):
        logs, kinds = tmp_path_factory.mktemp("windows"), ["sliding_attention", "full_attention"]
        model = tiny_model(
            "gemma3_text", num_hidden_layers=4, sliding_window=64, layer_types=kinds * 2
        )
        transfer = connector(stores=[str(store)])
        with running(
            Server(logs / "single", model=model),
            Server(logs / "one", transfer, model=model),
            Server(logs / "two", transfer, "-tp", 2, model=model),
        ) as servers:
            yield servers

    @pytest.fixture
    def single(self, everyone):
        return everyone[0]

    @pytest.fixture
    def servers(self, everyone):
        return everyone[1:]

    @staticmethod
    def publish(server, store, prompt, **options):
        """There is an entry for each block, head and group."""
        return publish(server, store, prompt, len(prompt) // BLOCK * 2 * 2, **options)

    @pytest.mark.every_release
    @pytest.mark.parametrize("direction", [1, -1])
    def test_a_prefix_from_one_server_serves_another(self, single, servers, store, direction):
        (writer, reader), prompt = servers[::direction], new_prompt(450)
        self.publish(writer, store, prompt)
        for each, tokens in (prompt[:300] + new_prompt(20), 288), (prompt, 448 - 288):
            with reader.loading(tokens):
                assert reader.complete(each) == same(single.complete(each))

    def test_prefill_hands_on_what_it_fetched(self, single, servers, store, start, router_for):
        (prefill, writer), prompt = servers, new_prompt(300)
        self.publish(writer, store, prompt[:200])
        decode = start("decode", connector(), model=single.model)
        with prefill.loading(192), decode.loading(299):
            assert router_for(prefill, decode).complete(prompt) == same(single.complete(prompt))

    def test_a_decode_that_has_a_store_loads_from_prefill(self, single, servers, router_for):
        prompt = new_prompt(300)
        with servers[1].loading(299):
            assert router_for(*servers).complete(prompt) == same(single.complete(prompt))

    def test_a_salt_keeps_prefixes_apart(self, servers, store):
        (writer, reader), prompt = servers, new_prompt(100)
        expected, _ = self.publish(writer, store, prompt, cache_salt="ours")
        for salt, tokens in ("theirs", 0), ("ours", 96):
            with reader.loading(tokens):
                assert reader.complete(prompt, cache_salt=salt) == expected

    def test_damaged_entries_are_recomputed_even_where_failed_loads_fail(self, servers, store):
        (writer, reader), prompt = servers, new_prompt(200)
        expected, entries = self.publish(writer, store, prompt)
        damage(entries)
        with reader.loading(192):
            assert reader.complete(prompt) == expected

    def test_a_store_that_has_gone_fails_no_request(self, servers, store):
        (writer, reader), prompt = servers, new_prompt(100)
        expected, _ = self.publish(writer, store, prompt)
        shutil.rmtree(store)
        assert reader.complete(prompt) == expected


@pytest.mark.every_release
def test_a_store_outlives_its_server(single, start, tmp_path):
    server, prompt = start("log", connector(stores=[str(tmp_path)])), new_prompt(200)
    publish(server, tmp_path, prompt, 6 * 2)
    with server.down():
        pass
    with server.loading(192):
        assert server.complete(prompt) == same(single.complete(prompt))


def test_a_fetch_that_falls_short_keeps_the_whole_blocks_before_the_damage(single, start, tmp_path):
    stages = start("log", connector(stores=[str(tmp_path)]), "-pp", 2, blocks=36)
    prompt = new_prompt(28 * BLOCK + 1)  # a second load would not fit beside it
    half = 14 * 2 * 2  # blocks, heads and stages
    publish(stages, tmp_path, prompt[: 14 * BLOCK], half)
    damage(publish(stages, tmp_path, prompt, half)[1])
    for _ in range(2):  # more than its whole cache
        stages.complete(new_prompt(1000), max_tokens=1)
    with stages.loading(28 * BLOCK):  # vLLM counts what was offered
        assert stages.complete(prompt) == same(single.complete(prompt))
