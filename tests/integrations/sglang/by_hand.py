"""A request that a test gives to each server itself, when it chooses, as a router would."""

import random
import threading
from concurrent.futures import Future

from tests.integrations.sglang.probe import Rank
from tests.integrations.sglang.servers import HOST, answer_of, replies_of, request
from tests.support.inference import PATIENCE, new_prompt, same, until


class Request:
    def __init__(self, prefill, prompt, **options):
        room = random.getrandbits(62)
        self.prompt, self._replies = prompt, {}
        self._body = request(prompt, **options) | {
            "rid": f"request-{room}",
            "bootstrap_host": HOST,
            "bootstrap_port": prefill.bootstrap_port,
            "bootstrap_room": room,
        }

    def send(self, *servers):
        """Post it to each server, without waiting for the reply."""
        for server in servers:
            self._replies[server] = Future()
            threading.Thread(target=self._post, args=[server], daemon=True).start()
        return self

    def abort(self, server):
        server.post("/abort_request", rid=self._body["rid"])

    def has_ended(self, server):
        return self._replies[server].done()

    def replies(self, server):
        return replies_of(self._replies[server].result(PATIENCE))

    def answer(self, server):
        """Wait for its tokens and their log probabilities."""
        return answer_of(self.replies(server))

    def failure(self, server, seconds=120):
        """Wait for it to end, and return why it failed, or None.

        SGLang's own timeouts are five minutes, so a request that only they end raises here.
        """
        response = self._replies[server].result(seconds)
        if not response.is_success:
            return response.text
        reason = response.json()["meta_info"]["finish_reason"]
        return str(reason) if reason["type"] == "abort" else None

    def _post(self, server):
        reply = self._replies[server]
        try:
            reply.set_result(server.http.post("/generate", json=self._body))
        except Exception as error:
            reply.set_exception(error)


def stalled(prefill, decode, tokens=50):
    """Return a request whose write waits at the gate of `prefill`, until `Rank.open_gate`."""
    prefill.ask(Rank.shut_gate)
    sent = Request(prefill, new_prompt(tokens)).send(prefill, decode)
    until(lambda: all(prefill.ask(Rank.has_stalled_write)))
    return sent


def retracted(prefill, decode, prompt, **options):
    """Return a request that `decode` has begun and retracted. It waits for /continue_generation."""
    with decode.stopping_after(3):
        sent = Request(prefill, prompt, tokens=100, **options).send(prefill, decode)
        until(decode.is_held)
        until(prefill.is_empty)
        decode.post("/pause_generation", mode="retract")
    return sent


def check_recomputed(sent, decode, new_single):
    """Check that a `retracted` request went on with new weights, which were given a version."""
    [reply] = sent.replies(decode)
    [(tokens, logprobs)] = answer_of([reply])
    old = reply["meta_info"]["weight_versions"][-1]["start"]
    assert 0 < old < 94
    expected = new_single.complete(sent.prompt + tokens[:old])
    assert [(tokens[old:][:6], logprobs[old:][:6])] == same(expected)
