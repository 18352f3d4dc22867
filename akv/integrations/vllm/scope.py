"""What vLLM's configuration and requests say about the meaning of its cache."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import vllm
from vllm import envs

import akv
from akv.integrations.common.checkpoint import digest_of

_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version"}
# With its caches off, vLLM numbers multimodal inputs instead of hashing them.
_NUMBERED = re.compile(r"renderer-?\d+-mm-\d+-")
# Anything else is a name that the client chose, which others may choose too.
_HASHED = re.compile(r"[0-9a-f]{64}$")


def scope_of(config: Any) -> akv.Scope:
    model, speculation = config.model_config, config.speculative_config
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    drafter = None
    if speculation is not None and (speculation.use_eagle() or speculation.uses_draft_model()):
        drafter = [speculation.method, *_checkpoint(speculation.draft_model_config)]
    name, revision = _checkpoint(model)
    return akv.Scope(
        model=name,
        revision=revision,
        quantization=[str(model.dtype), model.quantization, config.cache_config.cache_dtype],
        # LongRoPE picks its factors by the longest length that is served.
        rope=[rope, model.max_model_len] if "longrope" in str(rope) else rope,
        speculation=drafter,
        extra={
            "vllm": vllm.__version__,
            "config": _digest(_essentials(model.hf_config.to_dict())),
            "dummy weights": config.load_config.load_format == "dummy",
        },
    )


def prompt_of(request: Any, adapters: Mapping[str, str]) -> akv.Prompt | None:
    """Name a request's pages for the stores."""
    if not _has_name(request):
        return None
    lora, salt = request.lora_request, request.cache_salt
    return akv.Prompt(
        request.prompt_token_ids,
        salt=_digest(salt) if salt else "",
        # An adapter's name and path stay the same when its files change, and a store outlives that.
        adapter=lora and (_adapter(lora, adapters) if lora.lora_name in adapters else akv.UNNAMED),
        media={
            at: _digest(name) if _HASHED.search(name) else akv.UNNAMED
            for at, name in _media(request)
        },
        key=key_of(request),
    )


def content_of(request: Any, tokens: int, adapters: Mapping[str, str]) -> str | None:
    """Hash all that decides what the pages of a request's first `tokens` hold."""
    if not _has_name(request):
        return None
    lora = request.lora_request
    owner = [request.cache_salt, lora and _adapter(lora, adapters), _media(request)]
    ids = msgspec.msgpack.encode(request.prompt_token_ids[:tokens])
    return _digest([owner, hashlib.sha256(ids).hexdigest()])


def key_of(request: Any) -> str:
    """A client chooses most of a request's id, and so its length."""
    return str(request.request_id[-200:])


def _has_name(request: Any) -> bool:
    numbered = any(_NUMBERED.search(name) for _, name in _media(request))
    return request.prompt_embeds is None and not request.resumable and not numbered


def _media(request: Any) -> list[tuple[int, str]]:
    return [(feature.mm_position.offset, feature.identifier) for feature in request.mm_features]


def _adapter(lora: Any, adapters: Mapping[str, str]) -> str:
    return _digest([lora.lora_name, adapters.get(lora.lora_name, lora.lora_path)])


def _checkpoint(model: Any) -> tuple[str, str]:
    name, revision = model.model, getattr(model.revision, "resolved", model.revision) or ""
    if Path(name).exists():
        name, revision = "a local checkpoint", _local(name) + revision
    # Some loaders take the weights from elsewhere, such as S3, and only the config from `model`.
    if (weights := model.model_weights) and Path(weights).exists():
        revision += _local(weights)
    elif weights:
        name = weights
    if not revision:
        raise akv.ConfigError(
            f"the version of {weights or model.model} is not known: give vLLM --revision"
        )
    return name, revision


def _local(path: str) -> str:
    return digest_of(Path(path), Path(envs.VLLM_CACHE_ROOT, "akv", "digests"))


def _essentials(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _essentials(each) for key, each in value.items() if key not in _INCIDENTAL}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
