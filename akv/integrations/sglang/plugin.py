"""Fitting akv into an SGLang process, or refusing to let it start.

If a plug-in's entry point fails, SGLang only logs that. So this module runs later, from inside
SGLang's own start-up, where an exception stops the server. It imports SGLang's modules only once it
has checked the release.
"""

import enum
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import sglang
from sglang.srt.environ import envs

import akv
from akv.integrations.common import check_version
from akv.integrations.sglang import BACKEND, hooks

if TYPE_CHECKING:
    from akv.integrations.sglang.scheduler import SchedulerHooks
    from akv.integrations.sglang.updates import WeightHooks


def install(server_args: Any, *, in_scheduler: bool) -> None:
    """Make the transfer back end known to this process. It may be called again.

    Raises:
        ConfigError: akv cannot run safely in this release of SGLang, or with these arguments.
    """
    check_version("sglang", sglang.__version__)
    _refuse_features(server_args)
    _add_backend()
    if in_scheduler and server_args.disaggregation_mode != "null":
        _scheduler_hooks()


def install_storage(server_args: Any) -> None:
    """Prepare a scheduler's process for the storage back end. It may be called again.

    Raises:
        ConfigError: akv cannot run safely in this release of SGLang, or with these arguments.
    """
    check_version("sglang", sglang.__version__)
    from akv.integrations.sglang.hicache import attachment

    attachment.install(server_args, _weight_hooks())


def _refuse_features(arguments: Any) -> None:
    """Refuse unsupported arguments. Unsupported kinds of cache are refused in `parts.py`."""
    refused = {
        "--enable-pd-role-switch": arguments.enable_pd_role_switch,
        "--elastic-ep-backend": arguments.elastic_ep_backend,
        "--disaggregation-enable-kv-checksum (set AKV_CHECKSUM=true instead)": (
            arguments.disaggregation_enable_kv_checksum
        ),
        # akv's ranks start together, and pipeline stages wake one after another.
        "--enable-memory-saver with --pp-size": (
            arguments.enable_memory_saver and arguments.pp_size > 1
        ),
        "SGLANG_RUST_SERVER on prefill": (
            arguments.disaggregation_mode == "prefill" and envs.SGLANG_RUST_SERVER.get()
        ),
        "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE=0": (
            not envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE.get()
        ),
    }
    if names := [name for name, used in refused.items() if used]:
        raise akv.ConfigError(f"akv does not support SGLang's {', nor '.join(names)}")


@cache
def _add_backend() -> None:
    from sglang.srt.disaggregation.utils import TransferBackend as Known

    members = {each.name: each.value for each in Known} | {"AKV": BACKEND}
    backends = enum.Enum("TransferBackend", members, module=Known.__module__)  # type: ignore[misc]
    hooks.apply(
        {
            "disaggregation.utils.TransferBackend": backends,
            "disaggregation.utils.get_kv_class": _get_kv_class,
        }
    )


def _get_kv_class(original: Callable[..., Any], backend: enum.Enum, kind: enum.Enum) -> Any:
    from akv.integrations.sglang import bootstrap, decode, prefill

    match backend.value == BACKEND and kind.value:
        case "manager":
            return _scheduler_hooks().make_manager
        case "sender":
            return prefill.AkvKVSender
        case "receiver":
            return decode.AkvKVReceiver
        case "bootstrap_server":
            return bootstrap.BootstrapServer
    return original(backend, kind)


@cache
def _scheduler_hooks() -> "SchedulerHooks":
    from akv.integrations.sglang.scheduler import SchedulerHooks

    return SchedulerHooks(_weight_hooks())


@cache
def _weight_hooks() -> "WeightHooks":
    from akv.integrations.sglang.updates import WeightHooks

    return WeightHooks()
