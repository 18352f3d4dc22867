"""A transfer back end and a HiCache storage back end for unmodified SGLang. See docs/sglang.md.

Where akv is installed, every SGLang process calls `register`. So that function only adds the choice
"akv", and everything else waits until a server has made that choice.
"""

from typing import Any

BACKEND = "akv"


def register() -> None:
    """The entry point that SGLang calls before it has read its arguments."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_disagg_transfer_backend_choices

    add_disagg_transfer_backend_choices([BACKEND])
    # The launcher checks its arguments first, and each process then publishes them to itself.
    checking = "sglang.srt.arg_groups.pd_disaggregation_hook.handle_pd_disaggregation"
    for target in checking, "sglang.srt.runtime_context.publish":
        HookRegistry.register(target, _install_if_chosen, HookType.BEFORE)


def serves_hicache(extra_config: str | None) -> bool:
    """Whether `--hicache-storage-backend-extra-config` names akv."""
    if not extra_config:
        return False
    try:
        from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

        config, *_ = HybridCacheController.parse_storage_backend_extra_config(extra_config)
        return bool(config.get("backend_name") == BACKEND)
    except Exception:  # SGLang reports a bad config itself, and another release may lack this call
        return False


def _install_if_chosen(server_args: Any, *_: Any, role: str | None = None, **__: Any) -> None:
    """Install akv if the server has chosen it. Otherwise this must be harmless in any release."""
    if getattr(server_args, "disaggregation_transfer_backend", None) == BACKEND:
        from akv.integrations.sglang.plugin import install

        install(server_args, in_scheduler=role == "scheduler")
    extra_config = getattr(server_args, "hicache_storage_backend_extra_config", None)
    if role == "scheduler" and serves_hicache(extra_config):
        from akv.integrations.sglang.plugin import install_storage

        install_storage(server_args)
