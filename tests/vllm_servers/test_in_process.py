"""What the CPU build cannot serve in reasonable time, against vLLM's own classes."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.request import Request

import akv
from akv.integrations.vllm import layout, prefixes, scope
from akv.integrations.vllm.options import Options, options_of
from tests.vllm_servers.servers import MODEL

pytestmark = pytest.mark.timeout(600)

LAYER, BLOCKS, SCOPE = "model.layers.0.attn", 4, akv.Scope(model="toy", revision="1")


def engine(**arguments):
    defaults = {"model": MODEL, "dtype": "float32", "enforce_eager": True}
    return EngineArgs(**defaults | arguments).create_engine_config()


def request(**arguments):
    return Request("r", list(range(20)), SamplingParams(), None, **arguments)


def image(name, offset=2):
    return [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, 4))]


def caches_of(spec):
    tensors = [specs.KVCacheTensor(0, [LAYER], 0, 0)]
    return specs.KVCacheConfig(BLOCKS, tensors, [specs.KVCacheGroupSpec([LAYER], spec)])


def rank_cache(spec, tensor, rank, size, heads):
    backend = SimpleNamespace(get_name=lambda: "TOY")
    layer = SimpleNamespace(get_attn_backend=lambda: backend)
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(tensor_parallel_size=size),
        model_config=SimpleNamespace(hf_text_config=None, get_total_num_kv_heads=lambda: heads),
        compilation_config=SimpleNamespace(static_forward_context={LAYER: layer}),
        speculative_config=None,
    )
    return layout.cache_of(config, caches_of(spec), {LAYER: tensor}, rank)


def attention(kind, heads, **fields):
    return kind(block_size=16, num_kv_heads=heads, head_size=4, dtype=torch.float32, **fields)


def move(source, destination):
    """Block 1 of one cache goes to block 2 of another."""
    with (
        akv.BlockingRuntime(source, SCOPE, transport="tcp") as prefill,
        akv.BlockingRuntime(destination, SCOPE, transport="tcp") as decode,
    ):
        ticket = akv.Ticket("r", source=prefill.sources, tokens=16)
        send = prefill.send(ticket, {"0": [1]})
        receive = decode.receive(ticket, {"0": [2]})
        receive.wait(30)
        send.cancel()
        receive.result()


def test_the_scope_follows_the_configuration():
    plain = scope.scope_of(engine())
    assert len(plain.revision) == 40
    assert scope.scope_of(engine(max_model_len=512, tensor_parallel_size=2)) == plain
    changes = {"dtype": "bfloat16"}, {"hf_overrides": {"n_inner": 8}}, {"load_format": "dummy"}
    for change in changes:
        assert scope.scope_of(engine(**change)) != plain


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    """Save 4 MiB of weights, of which one value is given."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))

    def save(folder, weight):
        engine().model_config.hf_config.save_pretrained(tmp_path / folder)
        weights = torch.zeros(1 << 20).index_fill(0, torch.tensor(2000), weight)
        save_file({"weight": weights}, tmp_path / folder / "model.safetensors")
        return engine(model=str(tmp_path / folder), skip_tokenizer_init=True)

    return save


def test_a_local_checkpoint_is_known_by_its_weights_and_not_its_path(checkpoint, tmp_path):
    a, b, c = map(
        scope.scope_of, [checkpoint("a", 1.0), checkpoint("b", 1.0), checkpoint("c", 2.0)]
    )
    assert a == b != c
    assert any((tmp_path / "cache/akv/digests").iterdir())


def test_so_is_a_local_drafter(checkpoint):
    def scope_with(drafter):
        config = engine()
        config.speculative_config = SimpleNamespace(
            method="eagle", use_eagle=lambda: True, draft_model_config=drafter.model_config
        )
        return scope.scope_of(config)

    a, b, c = map(scope_with, [checkpoint("a", 1.0), checkpoint("b", 1.0), checkpoint("c", 2.0)])
    assert a == b != c


def test_weights_that_lie_apart_from_their_config_are_part_of_the_scope(checkpoint, tmp_path):
    checkpoint("a", 1.0), checkpoint("b", 2.0)
    places = "", str(tmp_path / "a"), str(tmp_path / "b"), "s3://models/a", "s3://models/b"
    config, scopes = engine(), []
    for config.model_config.model_weights in places:
        scopes.append(scope.scope_of(config))
    assert [scopes.count(each) for each in scopes] == [1] * len(places)


def test_all_that_changes_a_requests_pages_changes_its_content():
    requests = [
        request(),
        request(cache_salt="a"),
        request(lora_request=LoRARequest("sql", 1, "/a")),
        request(lora_request=LoRARequest("sql", 1, "/b")),
        request(mm_features=image("cat")),
        request(mm_features=image("dog")),
        request(mm_features=image("dog", offset=3)),
    ]
    assert len({scope.content_of(each, 19, {}) for each in requests} - {None}) == len(requests)


def test_inputs_with_no_name_are_not_moved():
    for each in (
        request(prompt_embeds=torch.zeros(20, 4)),
        request(mm_features=image("renderer0-mm-1-image-0")),
    ):
        assert (scope.content_of(each, 19, {}), scope.prompt_of(each, {})) == (None, None)


def test_stores_take_an_adapter_only_by_a_declared_version(tmp_path):
    spec, tuned = attention(specs.FullAttentionSpec, 1), LoRARequest("sql", 1, "/a")
    cache = rank_cache(spec, torch.zeros(BLOCKS, 1, 16, 8), 0, 1, 1)
    with akv.BlockingRuntime(cache, SCOPE, transport="tcp", stores=[tmp_path]) as runtime:

        def stored(adapters, publish=False, **arguments):
            prompt = scope.prompt_of(request(**arguments), adapters)
            if publish:
                runtime.publish(prompt, {"0": [1, 2]}).wait(30)
            return runtime.run(lambda runtime: runtime.lookup(prompt))

        assert stored({}, publish=True, lora_request=tuned) == 0
        assert stored({"sql": "v1"}, publish=True, lora_request=tuned) == 16
        assert stored({"sql": "v2"}, lora_request=tuned) == stored({}) == 0
        assert stored({}, publish=True, mm_features=image("c" * 64)) == 16
        assert stored({}, mm_features=image("d" * 64)) == 0
        assert stored({}, publish=True, mm_features=image("a client's name for it")) == 0


@pytest.mark.parametrize(
    ("kind", "heads", "rank"),
    [(specs.MLAAttentionSpec, 1, 3), *((specs.FullAttentionSpec, 2, rank) for rank in range(4))],
)
def test_each_of_four_ranks_receives_the_head_that_it_replicates(kind, heads, rank):
    whole, part = torch.rand(BLOCKS, heads, 16, 8), torch.zeros(BLOCKS, 1, 16, 8)
    move(
        rank_cache(attention(kind, heads), whole, 0, 1, heads),
        rank_cache(attention(kind, 1), part, rank, 4, heads),
    )
    assert torch.equal(part[2, 0], whole[1, rank * heads // 4])


def test_a_block_that_the_kernel_splits_moves_whole():
    spec, source = attention(specs.FullAttentionSpec, 2), torch.rand(2 * BLOCKS, 2, 8, 8)
    destination = torch.zeros_like(source)
    move(rank_cache(spec, source, 0, 1, 2), rank_cache(spec, destination, 0, 1, 2))
    assert torch.equal(destination[4:6], source[2:4])
    assert destination.count_nonzero() == source[2:4].count_nonzero()


def test_state_does_not_move_between_unequal_sizes():
    spec = specs.MambaSpec(block_size=16, shapes=((8,),), dtypes=(torch.float32,))
    one, two = (rank_cache(spec, torch.zeros(BLOCKS, 1, 1, 8), 0, size, 1) for size in (1, 2))
    with pytest.raises(akv.IncompatiblePeerError):
        move(one, two)


def test_caches_that_cannot_be_moved_are_refused_at_the_start():
    chunked = attention(specs.ChunkedLocalAttentionSpec, 1, attention_chunk_size=64)
    state = specs.MambaSpec(block_size=16, shapes=((8,),), dtypes=(torch.float32,))
    with pytest.raises(akv.ConfigError, match="ChunkedLocalAttentionSpec"):
        layout.check(engine(), caches_of(chunked), stores=False)
    with pytest.raises(akv.ConfigError, match="recurrent state"):
        layout.check(engine(), caches_of(state), stores=True)


def test_options():
    def options(**extra):
        transfer = KVTransferConfig(kv_connector_extra_config=extra)
        return options_of(SimpleNamespace(kv_transfer_config=transfer))

    assert options().runtime["settings"] == akv.Settings()
    chosen = options(isolation="always", staging_bytes="16MiB", load_timeout=5)
    assert chosen.runtime["settings"] == akv.Settings(isolation="always", staging_bytes=16 << 20)
    assert chosen.load_timeout == 5
    for name, value in ("load_timeout", "soon"), ("claim_timeout", 0), ("lsiten", "x"):
        with pytest.raises(akv.ConfigError, match=name):
            options(**{name: value})
    chosen = options(claim_timeout="2m", queue_timeout="1h", load_timeout="500ms")
    assert (chosen.claim_timeout, chosen.queue_timeout, chosen.load_timeout) == (120, 3600, 0.5)
    assert chosen.runtime.keys() == {"settings"}
    with pytest.raises(akv.ConfigError) as raised:
        options(claim_timout=1, load_timeout=0, adapters={"sql": "$(SQL)"}, max_peers=0, config=5)
    for words in (
        "is not an option: did you mean 'claim_timeout'",
        "the argument load_timeout must be",
        "the argument adapters has $(SQL)",
        "the argument max_peers",
        "the argument config",
    ):
        assert words in str(raised.value)


def test_a_lookup_that_still_waits_at_the_load_timeout_is_a_miss(monkeypatch):
    now, waiting = 0.0, Future()
    monkeypatch.setattr(prefixes, "time", SimpleNamespace(monotonic=lambda: now))
    stores = prefixes.Prefixes(
        SimpleNamespace(parallel_config=SimpleNamespace(world_size=1)),
        SimpleNamespace(kv_cache_config=caches_of(attention(specs.FullAttentionSpec, 1))),
        Options({}, load_timeout=30),
        SimpleNamespace(submit=lambda *_, **__: waiting),
        order=None,
    )
    stores.arrive(request())
    offers = []
    for now in 0, 29, 31, 32:  # noqa: B007 (the clock reads it)
        offers.append(stores.offer("r", have=0))
    assert (offers, waiting.cancelled()) == ([None, None, 0, 0], True)
