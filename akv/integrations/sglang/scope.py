"""What SGLang's configuration and requests say about the meaning of its cache."""

import hashlib
import json
import re
from array import array
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import huggingface_hub
import numpy as np
import sglang
from sglang.srt.environ import envs
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.runtime_context import get_model, get_spec

import akv
from akv.integrations.common import Content, checkpoint_of, digest_of_data, digest_of_parameters

_INCIDENTAL = {"_name_or_path", "transformers_version"}
_GENERATION = re.compile(r"\|akv_weights=[0-9a-f]{32}")
_ADAPTER = re.compile(r"\|akv_adapter=[0-9a-f]{32}")
_adapter_digests: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # while each is loaded


def scope_of(scheduler: Any) -> akv.Scope:
    """Describe the model that a scheduler has loaded. All of its ranks give the same result."""
    # The scheduler has a config of its own, whose path an update from disk does not change.
    model, settings = scheduler.tp_worker.model_runner.model_config, get_model()
    # With a remote store, the path is a local copy of the config, until an update replaces it.
    weights = getattr(model, "model_weights", None) if Path(model.model_path).exists() else None
    name, revision = _checkpoint(model.model_path, model.revision, weights)
    scales = settings.quantization_param_path and _config(Path(settings.quantization_param_path))
    return akv.Scope(
        model=name,
        revision=f"dummy weights for {revision}" if settings.load_format == "dummy" else revision,
        quantization=[str(model.dtype), model.quantization, scales],
        extra={
            "sglang": sglang.__version__,
            # The loaded config will not do, since SGLang pads its sizes to suit the ranks.
            "config": _config(Path(model.model_path, "config.json")),
            "overrides": model.model_override_args,
            "looped layers": settings.training_free_loop,
        },
    )


def drafter_name() -> str:
    """Name the drafter's buffers. It is no part of the scope, since prefill may do without it."""
    settings = get_spec()
    path, revision = (
        settings.speculative_draft_model_path,
        settings.speculative_draft_model_revision,
    )
    checkpoint = path and _checkpoint(path, revision)
    identity = [settings.speculative_algorithm, settings.speculative_draft_model_quantization]
    return f"draft {digest_of_data([identity, checkpoint])[:12]}"


def content_of(scheduler: Any, request: Any, tokens: int) -> str:
    """Hash what decides the cache of a request's first `tokens`, as both servers see it.

    Each server names images and audio by the features that it has computed itself, and derives the
    tokens that stand for them from that name. So only their kinds and places count here.

    Raises:
        Exception: The request is malformed. SGLang has not checked all that this reads.
    """
    ids: Any = np.array(request.origin_input_ids, np.int64)
    if len(ids) < tokens:  # it was retracted, and prefill computes its output so far again
        ids = np.append(ids, np.array(request.output_ids, np.int64))
    ids[ids >= scheduler.model_config.vocab_size] = 0
    media = request.multimodal_inputs.mm_items if request.multimodal_inputs else []
    embeddings, overrides = request.input_embeds, request.positional_embed_overrides
    key = _ADAPTER.sub("", with_generation(request.extra_key, None) or "")
    others = [
        # This is the client's salt. `request.cache_salt` has the names of the media mixed in.
        RadixKey.from_req(request, array("q")).request_cache_salt,
        key.replace(request.lora_id or "", ""),
        [(item.modality.name, item.offsets) for item in media],
        embeddings and hashlib.sha256(np.array(embeddings, np.float32).data).hexdigest(),
        overrides and overrides.positions,
        request.token_type_ids,
    ]
    adapter = request.lora_id and _adapter(scheduler, request.lora_id)
    return Content("request", ids, salt=others, adapter=adapter).digest(tokens)


def with_generation(extra_key: str | None, generation: str | None) -> str | None:
    """Return a key of SGLang's prefix cache with this generation of the weights, and no other."""
    plain = _GENERATION.sub("", extra_key or "")
    if generation is not None:
        return f"{plain}|akv_weights={generation[:32]}"
    return extra_key and (plain or None)


def with_adapter(scheduler: Any, extra_key: str | None, lora_id: str | None) -> str | None:
    """Return a client's `extra_key` with a hash of its request's LoRA adapter, or of having none.

    SGLang only appends the `lora_id`. That may come from the adapter's name and path, which say
    nothing of its weights, and a client that has no adapter could put it in its own key.
    """
    if not extra_key and lora_id is None:
        return extra_key
    try:
        adapter: object = lora_id and _adapter(scheduler, lora_id)
    except LookupError:  # SGLang fails the request
        adapter = "unknown"
    return f"{extra_key or ''}|akv_adapter={digest_of_data(adapter)[:32]}"


def adapter_name(scheduler: Any, lora_id: str) -> str:
    """Return what a request's `lora_path` calls an adapter that is loaded."""
    return str(scheduler.tp_worker.model_runner.lora_manager.lora_refs[lora_id].lora_name)


def _adapter(scheduler: Any, lora_id: str) -> tuple[str, str]:
    """Return an adapter's name and digest. Its id is local, and its path does not name weights."""
    manager = getattr(scheduler.tp_worker.model_runner, "lora_manager", None)
    if manager is None or lora_id not in manager.loras:
        raise LookupError("no LoRA adapter has its lora_id, so name one with lora_path")
    adapter = manager.loras[lora_id]
    if adapter not in _adapter_digests:
        # Every rank has all of an adapter on the host, and takes its shard from there.
        tensors = adapter.embedding_layers | adapter.added_tokens_embeddings
        for layer in adapter.layers:
            tensors |= layer.weights
        digest = digest_of_parameters(
            (name, tensors[name].contiguous()) for name in sorted(tensors)
        )
        _adapter_digests[adapter] = digest_of_data([digest, adapter.scaling])
    return adapter_name(scheduler, lora_id), _adapter_digests[adapter]


def _checkpoint(name: str, revision: str | None, weights: str | None = None) -> tuple[str, str]:
    """Identify a checkpoint. SGLang does not record a hub's commit, so ask the hub's cache."""
    if not Path(name).exists() and "://" not in name:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        revision = Path(config).parent.name if isinstance(config, str) else revision
    cache = Path(envs.SGLANG_CACHE_DIR.get(), "akv", "digests").expanduser()
    return checkpoint_of(name, revision, cache, weights)


def _config(file: Path) -> str | None:
    if not file.is_file():
        return None
    config = json.loads(file.read_bytes())
    return digest_of_data({key: config[key] for key in config.keys() - _INCIDENTAL})
