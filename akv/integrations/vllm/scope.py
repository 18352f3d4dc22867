"""What vLLM's configuration and requests say about the meaning of its cache."""

import re
import secrets
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import vllm
from vllm import envs

import akv
from akv.integrations.common import Content, checkpoint_of, digest_of_data

_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version"}
# vLLM's hash of a multimodal input. Any other identifier was chosen by the client, and another
# client may choose it too.
_HASHED = re.compile(r"([0-9a-f]+:)?content:[0-9a-f]+")


def scope_of(config: Any) -> akv.Scope:
    """Describe the model, but not its drafter, which only one side may have. See `drafter_of`."""
    model = config.model_config
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    name, revision = _checkpoint(model)
    return akv.Scope(
        model=name,
        revision=revision,
        quantization=[str(model.dtype), model.quantization, config.cache_config.cache_dtype],
        # LongRoPE picks its factors by the longest length that is served.
        rope=[rope, model.max_model_len] if "longrope" in str(rope) else rope,
        extra={
            "vllm": vllm.__version__,
            "config": digest_of_data(_essentials(model.hf_config.to_dict())),
            "dummy weights": config.load_config.load_format == "dummy",
        },
    )


def drafter_of(config: Any) -> str:
    """Return a short digest of the drafter that has a cache of its own, or "" if there is none."""
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config is None:
        return ""
    model = speculation.draft_model_config
    meaning = [speculation.method, _checkpoint(model), str(model.dtype), model.quantization]
    return digest_of_data(meaning)[:16]


def content_of(config: Any, request: Any, adapters: Mapping[str, str]) -> Content | None:
    """Return what decides a request's pages, or `None` if vLLM does not say enough to name them."""
    if request.prompt_embeds is not None or request.resumable:
        return None
    media: dict[int, list[str]] = {}  # a video and its soundtrack start at the same token
    for each in request.mm_features:
        name = secrets.token_hex(16) if _numbers_media(config) else each.identifier
        media.setdefault(each.mm_position.offset, []).append(name)
    # An adapter's name and path stay the same when its files change, and a store outlives that.
    lora = request.lora_request
    has_version = lora is None or lora.lora_name in adapters
    return Content(
        key=request.request_id,
        tokens=request.prompt_token_ids,
        salt=request.cache_salt,
        adapter=lora and [lora.lora_name, adapters.get(lora.lora_name, lora.lora_path)],
        media=media,
        lasting=has_version and all(map(_HASHED.fullmatch, chain(*media.values()))),
    )


def _numbers_media(config: Any) -> bool:
    """Whether vLLM names multimodal inputs by a counter, as it does with its caches off.

    Two engines would then give different inputs the same name, so akv gives each a random one.
    """
    multimodal, encoder = config.model_config.multimodal_config, config.ec_transfer_config
    if multimodal is None or (encoder is not None and encoder.is_ec_transfer_instance):
        return False
    return not (multimodal.mm_processor_cache_gb or config.cache_config.enable_prefix_caching)


def _checkpoint(model: Any) -> tuple[str, str]:
    revision = getattr(model.revision, "resolved", model.revision)
    digests = Path(envs.VLLM_CACHE_ROOT, "akv", "digests")
    return checkpoint_of(model.model, revision, digests, model.model_weights)


def _essentials(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _essentials(each) for key, each in value.items() if key not in _INCIDENTAL}
