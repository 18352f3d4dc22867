"""A reply is published too, so that the next turn of a conversation computes only what is new."""

import json

import numpy as np
import pytest

from tests.integrations.vllm import models
from tests.integrations.vllm.servers import BLOCK, Server, connector, route, running, tiny_model
from tests.support.inference import new_prompt, same

HEADER = 32  # bytes of an entry


def storing(log, store, *flags, **options):
    return Server(log, connector(stores=[str(store)]), *flags, **options)


def contents(store):
    """Return the numbers in each entry of a directory store."""
    return {
        entry.name: np.frombuffer(entry.read_bytes()[HEADER:], np.float32)
        for entry in store.glob("akv-store/entries/*")
    }


def whole(tokens):
    return tokens - tokens % BLOCK


def first_turn(complete, prompt, reply):
    """Return the conversation after one turn."""
    [(tokens, _)] = complete(prompt, max_tokens=reply)
    return prompt + tokens


@pytest.fixture(scope="module")
def chat(logs, tmp_path_factory):
    with running(storing(logs / "chat", store := tmp_path_factory.mktemp("store"))) as (server,):
        server.store = store
        yield server


@pytest.mark.every_release
@pytest.mark.parametrize("reply", [2 * BLOCK - 10, 2 * BLOCK - 9, 3 * BLOCK])
def test_the_second_turn_loads_all_of_the_first_but_its_last_token(single, chat, reply):
    history = first_turn(chat.complete, new_prompt(BLOCK + 10), reply)
    chat.forget()
    with chat.loading(whole(len(history) - 1)):
        assert chat.complete(turn := history + new_prompt(9)) == same(single.complete(turn))


def test_so_it_does_when_a_stop_string_has_ended_the_reply(single, chat):
    history = first_turn(single.complete, prompt := new_prompt(20), 70)
    chat.complete(prompt, max_tokens=300, stop=" ".join(f"w{token}" for token in history[-3:]))
    chat.forget()
    with chat.loading(64):
        assert chat.complete(turn := history + new_prompt(3)) == same(single.complete(turn))


def test_prefill_loads_what_another_server_has_decoded(single, chat, start):
    decode = start("decode", connector(stores=[str(chat.store)]), "-tp", 2)
    history = first_turn(lambda *a, **k: route(chat, decode, *a, **k), new_prompt(50), 60)
    decode.forget(), chat.forget()
    with chat.loading(96):
        turn = history + new_prompt(9)
        assert route(chat, decode, turn) == same(single.complete(turn))


def test_a_sliding_window_is_whole_wherever_the_reply_ends(tmp_path):
    with running(
        Server(tmp_path / "single", model=models.windows()),
        storing(tmp_path / "chat", tmp_path / "store", model=models.windows()),
    ) as (single, chat):
        for length in 4 * BLOCK + 1, 4 * BLOCK + 20, 5 * BLOCK:
            history = first_turn(chat.complete, new_prompt(20), length - 20)
            chat.forget()
            with chat.loading(4 * BLOCK):
                assert chat.complete(turn := [*history, 9]) == same(single.complete(turn))


class TestWithEagle:
    @pytest.fixture(scope="class")
    @classmethod
    def eagles(cls, tmp_path_factory):
        """Two servers, each with a store of its own."""
        drafter = {"method": "eagle", "model": str(models.eagle()), "num_speculative_tokens": 2}
        flags, folder = ("--speculative-config", json.dumps(drafter)), tmp_path_factory.mktemp("e")
        servers = [
            storing(folder / f"{name}.log", folder / name, *flags, model=tiny_model())
            for name in "ab"
        ]
        for server, name in zip(servers, "ab", strict=True):
            server.store = folder / name
        with running(*servers):
            yield servers

    @staticmethod
    def published(server, action):
        """Return what `action` returns, and the entries that it adds to the server's store."""
        before, result = contents(server.store), action()
        server.forget()
        return result, {n: each for n, each in contents(server.store).items() if n not in before}

    @pytest.mark.every_release
    def test_a_page_is_not_served_for_another_next_token(self, single, eagles):
        (server, _), head = eagles, new_prompt(2 * BLOCK)
        server.complete([*head, 100, 101], max_tokens=1)
        for following, tokens in (100, 2 * BLOCK), (200, BLOCK):
            server.forget()
            with server.loading(tokens):
                prompt = [*head, following, 300]
                assert server.complete(prompt) == same(single.complete(prompt))

    def test_a_reply_is_stored_as_it_would_be_as_a_prompt(self, eagles):
        (one, other), prompt = eagles, new_prompt(BLOCK)
        history, replied = self.published(one, lambda: first_turn(one.complete, prompt, 70))
        _, prompted = self.published(other, lambda: other.complete(history, max_tokens=1))
        assert len(replied) == 3 * 2  # blocks and heads
        assert replied == {name: pytest.approx(each, abs=1e-3) for name, each in prompted.items()}
        assert one.metric("spec_decode_num_draft_tokens_total") > 70  # so some were rejected

    def test_decode_publishes_only_what_the_same_drafter_has_seen(self, eagles, prefill):
        def decoded(source):
            prompt = new_prompt(40)
            return self.published(decode, lambda: route(source, decode, prompt, max_tokens=30))[1]

        drafting, decode = eagles
        assert (len(decoded(prefill)), len(decoded(drafting))) == (0, 2 * 2)
