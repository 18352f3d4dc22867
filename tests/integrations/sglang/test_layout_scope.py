"""Which servers count as having one model, and which requests as having one prompt."""

import json
import weakref
from array import array
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

import akv
from akv.integrations.sglang.scope import content_of, drafter_name, scope_of, with_generation

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 512}
PROMPT = [5, 6, 7, 8]


@pytest.fixture(autouse=True)
def configured(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with get_context().override_server_args():
        yield


def checkpoint(folder, weights=b"weights", **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    if weights:
        (folder / "model.safetensors").write_bytes(weights)
    return str(folder)


def scope(model, **flags):
    model = ModelConfig(model) if isinstance(model, str) else model
    with get_context().override_server_args(**flags):
        worker = SimpleNamespace(model_runner=SimpleNamespace(model_config=model))
        return scope_of(SimpleNamespace(tp_worker=worker))


class TestScope:
    def test_a_copy_elsewhere_with_other_parallelism_is_the_same_model(self, tmp_path):
        copy = checkpoint(tmp_path / "b", transformers_version="4.0.0")
        flags = {"tp_size": 4, "page_size": 64, "speculative_algorithm": "EAGLE"}
        assert scope(checkpoint(tmp_path / "a")) == scope(copy, **flags)

    def test_all_that_changes_the_cache_changes_the_scope(self, tmp_path):
        path, scales = checkpoint(tmp_path / "a"), [tmp_path / "1.json", tmp_path / "2.json"]
        for file in scales:
            file.write_text(json.dumps({"kv_cache": file.stem}))
        scopes = [
            scope(path),
            scope(checkpoint(tmp_path / "tuned", b"weightz")),
            scope(checkpoint(tmp_path / "edited", rope_theta=5.0)),
            scope(ModelConfig(path, model_override_args='{"rope_theta": 5.0}')),
            scope(ModelConfig(path, dtype="float32")),
            scope(path, load_format="dummy"),
            scope(path, training_free_loop='{"start": 0, "end": 1}'),
            *(scope(path, quantization_param_path=str(file)) for file in scales),
        ]
        assert len(set(map(repr, scopes))) == len(scopes)

    def test_a_name_on_the_hub_stands_for_the_commit_that_was_fetched(self, tmp_path):
        repository = tmp_path / "hub" / "models--team--model"
        model = ModelConfig(checkpoint(repository / "snapshots" / ("a" * 40)))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("a" * 40)
        model.model_path = "team/model"
        assert (scope(model).model, scope(model).revision) == ("team/model", "a" * 40)

    def test_remote_weights_need_a_revision_and_do_not_outlast_an_update(self, tmp_path):
        model = ModelConfig(checkpoint(tmp_path / "config", weights=None))
        model.model_weights = "s3://bucket/first"
        with pytest.raises(akv.ConfigError, match=r"s3://bucket/first.*--revision"):
            scope(model)
        model.revision = "1"
        assert scope(model).model == "s3://bucket/first"
        model.model_path = "s3://bucket/second"
        assert scope(model).model == "s3://bucket/second"

    def test_a_drafter_is_known_by_its_content(self, tmp_path):
        def name(folder, weights):
            path = checkpoint(tmp_path / folder, weights)
            with get_context().override_server_args(speculative_draft_model_path=path):
                return drafter_name()

        assert name("a", b"one") == name("b", b"one") != name("c", b"two")


def lora_weights(keys=1.0, embeddings=1.0, alpha=2):
    targets = ["o_proj", "embed_tokens"]
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": alpha, "target_modules": targets}
    base = SimpleNamespace(num_hidden_layers=2)
    adapter = LoRAAdapter("id", LoRAConfig(config_dict=config), base, None, None)
    adapter.initialize_weights_from_tensors(
        {
            "model.layers.1.self_attn.o_proj.lora_A.weight": torch.full((2, 8), keys),
            "model.embed_tokens.lora_embedding_A": torch.full((2, 8), embeddings),
        }
    )
    return adapter


def content(ids=PROMPT, *, output=(), adapter=None, weights=None, image=None, tokens=4, **fields):
    """Each call makes up an id for its adapter, as each server does."""
    lora = adapter and LoRARef(lora_name=adapter, lora_path="__tensor__")
    request = Req(
        "id", "", array("q", ids), SamplingParams(), lora_id=lora and lora.lora_id, **fields
    )
    request.output_ids.extend(output)
    if image is not None:
        start, pixels = image
        item = MultimodalDataItem(modality=Modality.IMAGE, feature=pixels, offsets=[(start, start)])
        item.set_pad_value()
        request.origin_input_ids[start] = item.pad_value
        request.extend_image_inputs(MultimodalInputs(mm_items=[item]))
    loras = {request.lora_id: weights or lora_weights()}
    manager = SimpleNamespace(lora_refs={request.lora_id: lora}, loras=loras)
    runner = SimpleNamespace(lora_manager=manager)
    scheduler = SimpleNamespace(
        model_config=SimpleNamespace(vocab_size=512), tp_worker=SimpleNamespace(model_runner=runner)
    )
    return content_of(scheduler, request, tokens)


class TestContent:
    def test_all_that_changes_the_cache_changes_the_name(self):
        names = [
            content(),
            content([5, 6, 7, 9]),
            content(cache_salt="a"),
            content(cache_salt="b"),
            content(extra_key="a"),
            content(adapter="a"),
            content(adapter="b"),
            content(adapter="a", weights=lora_weights(keys=2.0)),
            content(adapter="a", weights=lora_weights(embeddings=2.0)),
            content(adapter="a", weights=lora_weights(alpha=4)),
            content(image=(1, torch.ones(4))),
            content(image=(2, torch.ones(4))),
            content(image=(2, torch.ones(4)), cache_salt="a"),
            content(input_embeds=[[1.0]] * 4),
            content(input_embeds=[[2.0]] * 4),
        ]
        assert len(set(names)) == len(names)

    def test_what_each_server_makes_up_does_not(self):
        assert content(adapter="a", extra_key="k") == content(adapter="a", extra_key="k")
        assert content(image=(1, torch.ones(4))) == content(image=(1, torch.ones(4) + 1e-6))
        assert content(extra_key=with_generation("k", "0" * 64)) == content(extra_key="k")

    def test_an_adapter_is_hashed_once_and_is_not_kept(self, monkeypatch):
        hashed, weights = [], lora_weights()
        monkeypatch.setattr(
            "akv.integrations.sglang.scope.digest_of_parameters", lambda _: hashed.append(1)
        )
        assert content(adapter="a", weights=weights) == content(adapter="a", weights=weights)
        assert len(hashed) == 1
        kept = weakref.ref(weights)
        del weights
        assert kept() is None

    def test_a_retracted_request_is_its_prompt_and_its_output_but_for_the_last_token(self):
        assert content(PROMPT[:2], output=[*PROMPT[2:], 9]) == content()
