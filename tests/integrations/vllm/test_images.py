"""KV that an image has gone into is used for that image alone, and never guessed at."""

import base64
import io
import random

import pytest
from PIL import Image

from tests.integrations.vllm.servers import (
    FOR_PREFILL,
    Server,
    answer_of,
    connector,
    in_background,
    running,
)
from tests.support import tiny_models
from tests.support.forks import run_forked
from tests.support.inference import new_prompt, same, until

NO_CACHES = "--no-enable-prefix-caching", "--mm-processor-cache-gb", 0, "--trust-request-mm-kwargs"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    saved = run_forked(_save, folder := tmp_path_factory.mktemp("vision"))
    assert saved.returncode == 0, saved.stderr
    return folder


def _save(folder):
    tiny_models.save_with_vision(folder)


@pytest.fixture(scope="module")
def servers(logs, model):
    """One has no connector, two take images, and the last has no encoder."""
    with running(
        Server(logs / "vision-single", None, *NO_CACHES, model=model),
        Server(logs / "vision-prefill", connector(), model=model),
        Server(logs / "vision-decode", connector(), model=model),
        Server(logs / "vision-blind", connector("recompute"), "--language-model-only", model=model),
    ) as servers:
        yield servers


def new_image():
    Image.frombytes("RGB", (32, 32), random.randbytes(32 * 32 * 3)).save(png := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def new_text():
    return tiny_models.text_of(new_prompt(20, tiny_models.VOCABULARY - 1))


def chat(server, image, text, params=None, **options):
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": text}]
    body = {
        "messages": [{"role": "user", "content": content}],
        "kv_transfer_params": params,
        "max_tokens": 1 if params is FOR_PREFILL else 6,
        "temperature": 0,
        **dict.fromkeys(["logprobs", "ignore_eos", "return_token_ids"], True),
    }
    response = server.http.post("/v1/chat/completions", json=body | options)
    assert response.is_success, response.text
    return response.json()


def answer(reply):
    [choice] = reply["choices"]
    return [(choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]])]


def prefilled(prefill, image, text):
    """Return the prompt with its placeholders, and the parameters for decode."""
    reply = chat(prefill, image, text, FOR_PREFILL)
    return reply["prompt_token_ids"], reply["kv_transfer_params"]


def test_a_ticket_serves_its_own_image_alone(servers):
    single, prefill, decode, _ = servers
    cat, dog, text = new_image(), new_image(), new_text()
    of_cat, of_dog = answer(chat(single, cat, text)), answer(chat(single, dog, text))
    assert of_cat != same(of_dog)
    prompt, params = prefilled(prefill, cat, text)
    with decode.loading(len(prompt) - 1):
        assert answer(chat(decode, cat, text, params)) == same(of_cat)
    with decode.loading(0):
        assert answer(chat(decode, dog, text, prefilled(prefill, cat, text)[1])) == same(of_dog)


def test_a_decode_with_no_encoder_loads_the_prompt_and_never_computes_it(servers):
    single, prefill, _, blind = servers
    prompt, params = prefilled(prefill, image := new_image(), text := new_text())
    with blind.loading(len(prompt) - 1):
        assert answer_of(blind.post(prompt, params)) == same(answer(chat(single, image, text)))
    assert blind.post(prompt, params).status_code == 500  # its ticket is used

    prompt, params = prefilled(prefill, image, text)
    assert prefill.http.post("/reset_prefix_cache?reset_external=true").is_success
    assert blind.post(prompt, params).status_code == 500  # its load fails


def test_it_fails_a_request_whose_blocks_it_has_lost(servers):
    _, prefill, _, blind = servers
    response = in_background(
        blind.post, *prefilled(prefill, new_image(), new_text()), max_tokens=800
    )
    until(lambda: blind.metric("num_requests_running"))
    for path in "/pause?mode=keep", "/resume":
        assert blind.http.post(path).is_success
    assert response.result().status_code == 500


def test_images_that_vllm_only_numbers_stay_out_of_the_stores(servers, model, start, tmp_path):
    """With options for the processor, vLLM hashes the number, so that it looks like any hash."""
    single, transfer = servers[0], connector(stores=[str(tmp_path / "store")])
    first, second = (start(name, transfer, *NO_CACHES, model=model) for name in ("first", "second"))
    text, options = new_text(), {"mm_processor_kwargs": {"do_resize": True}}
    chat(first, new_image(), text, **options)
    first.complete(plain := new_prompt(70, tiny_models.VOCABULARY - 1))
    until(lambda: second.complete(plain) and second.loaded)  # so the store has all that it will
    with second.loading(0):
        reply = chat(second, image := new_image(), text, **options)
    assert answer(reply) == same(answer(chat(single, image, text, **options)))
