"""Names, options and refusals, against vLLM's own classes."""

import importlib
from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import vllm
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.request import Request

import akv
from akv.integrations.common import Weights, ticket_for
from akv.integrations.vllm import AkvConnector, layout, prefixes, scope, tickets
from akv.integrations.vllm.hooks import on_each_call
from akv.integrations.vllm.messages import Handshake
from akv.integrations.vllm.options import ConnectorOptions, options_of
from akv.integrations.vllm.requests import RequestRecord
from tests.integrations.vllm.servers import REAL_MODEL


def engine(**arguments):
    defaults = {"model": REAL_MODEL, "dtype": "float32", "enforce_eager": True}
    return EngineArgs(**defaults | arguments).create_engine_config()


def request(**arguments):
    return Request("r", list(range(20)), SamplingParams(), None, **arguments)


def image(name, offset=2):
    return [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, 4))]


def content_of(request, adapters=None):
    config = SimpleNamespace(
        model_config=SimpleNamespace(multimodal_config=None), ec_transfer_config=None
    )
    return scope.content_of(config, request, adapters or {})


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
    def name_of(drafter):
        config = engine()
        config.speculative_config = SimpleNamespace(
            method="eagle", use_eagle=lambda: True, draft_model_config=drafter.model_config
        )
        assert scope.scope_of(config) == scope.scope_of(engine())
        return scope.drafter_of(config)

    a, b, c = map(name_of, [checkpoint("a", 1.0), checkpoint("b", 1.0), checkpoint("c", 2.0)])
    assert a == b != c


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("eagle.config.EagleSpeculatorConfig", 1),
        ("eagle.config.Eagle3SpeculatorConfig", 1),
        ("mtp.config.MTPSpeculatorConfig", 1),
        ("multi_module_mtp.config.MultiModuleMTPSpeculatorConfig", 3),
        ("gemma4.config.Gemma4MTPSpeculatorConfig", 0),
        ("dflash.config.DFlashSpeculatorConfig", 0),
        ("standalone_ar.config.StandaloneARSpeculatorConfig", 0),
        ("ngram.config.NgramSpeculatorConfig", 0),
    ],
)
def test_a_page_is_named_by_as_many_more_tokens_as_its_drafter_reads(name, tokens):
    speculation = SimpleNamespace(num_speculative_tokens=3)
    kind = resolve_obj_by_qualname(f"vllm.v1.worker.gpu.spec_decode.{name}")
    speculation.speculator_config = kind(speculation)
    assert layout.lookahead_of(SimpleNamespace(speculative_config=speculation)) == tokens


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
        request(mm_features=image("a video") + image("dog")),
        request(mm_features=image("another video") + image("dog")),
    ]
    assert len({content_of(each).digest(19) for each in requests}) == len(requests)


def test_embeddings_have_no_name():
    assert content_of(request(prompt_embeds=torch.zeros(20, 4))) is None


def test_a_request_with_only_placeholders_fits_a_ticket_with_its_media():
    def offer_for(**arguments):
        digests = tickets.digests_of(content_of(request(**arguments)), 19)
        return tickets.Offer(ticket_for("r", ["tcp://127.0.0.1:1"], 19, digests, Weights()), [])

    def fit(offer, **arguments):
        content = content_of(request(**arguments))
        return offer.shared_with(content), offer.has_media_for(content)

    cat = offer_for(mm_features=image("cat"))
    assert (fit(cat), fit(cat, mm_features=image("cat"))) == ((0, True), (19, False))
    assert fit(cat, mm_features=image("dog")) == fit(cat, cache_salt="a") == (0, False)
    assert fit(offer_for()) == (19, False)


def test_stores_take_an_adapter_only_by_a_declared_version(tmp_path):
    tuned, toy = LoRARequest("sql", 1, "/a"), akv.Scope(model="toy", revision="1")
    cache = akv.Cache.from_tensors([torch.ones(4, 16, 8)], "page token dim")
    with akv.BlockingRuntime(cache, toy, transport="tcp", stores=[tmp_path]) as runtime:

        def stored(adapters, publish=False, **arguments):
            prompt = content_of(request(**arguments), adapters).prompt(Weights())
            if prompt is None:
                return None
            if publish:
                runtime.publish(prompt, [1, 2]).wait(30)
            return runtime.run(lambda runtime: runtime.lookup(prompt))

        assert stored({}, publish=True, lora_request=tuned) is None
        assert stored({"sql": "v1"}, publish=True, lora_request=tuned) == 16
        assert stored({"sql": "v2"}, lora_request=tuned) == stored({}) == 0
        assert stored({}, publish=True, mm_features=image("content:" + "c" * 64)) == 16
        assert stored({}, mm_features=image("content:" + "d" * 64)) == 0
        assert stored({}, publish=True, mm_features=image("uuid:" + "c" * 64)) is None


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
    monkeypatch.setattr(prefixes.layout, "page_tokens", lambda *_: [16])
    lookup = SimpleNamespace(submit=lambda *_, **__: waiting)
    monkeypatch.setattr(akv, "PrefixLookup", lambda *_: nullcontext(lookup))
    options = ConnectorOptions({"stores": ["/store"]}, load_timeout=30)
    ranks = SimpleNamespace(weights=Weights(), handshake=Handshake((), b"catalog"))
    stores = prefixes.Prefixes(
        SimpleNamespace(config=None, caches=None, options=options, ranks=ranks)
    )
    stores.name(record := RequestRecord(request(), content_of(request()), None))
    offers = []
    for now in 0, 29, 31, 32:  # noqa: B007 (the clock reads it)
        offers.append(stores.offer(record))
    assert (offers, waiting.cancelled()) == ([None, None, 0, 0], True)


@pytest.mark.parametrize("version", ["0.34.0", "0.37.0rc1", "0.360.0", "dev"])
def test_an_unknown_release_is_refused_by_name(monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(akv.ConfigError, match=f"0.35 and 0.36, and this is vllm {version}"):
        importlib.reload(akv.integrations.vllm)


def test_a_missing_way_to_update_weights_is_refused():
    refusal = pytest.raises(akv.ConfigError, match=r"cannot follow this vLLM: .* no reload")
    with refusal, on_each_call(SimpleNamespace(), "reload", print):
        pass


def test_a_scheduler_in_each_rank_is_refused():
    config = engine()
    config.kv_transfer_config = KVTransferConfig()
    config.parallel_config.distributed_executor_backend = "external_launcher"
    config.parallel_config.world_size = 2
    with pytest.raises(akv.ConfigError, match="external_launcher"):
        AkvConnector(config, None, None)
