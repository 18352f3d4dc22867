"""Applying hooks through SGLang's registry, which only logs one that fails."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

import akv


def apply(hooks: Mapping[str, Callable[..., Any]]) -> None:
    """Replace each class, and wrap each function in a hook that gets it as its first argument.

    The keys are names below `sglang.srt`.

    Raises:
        ConfigError: A hook did not take.
    """
    targets = {f"sglang.srt.{name}": hook for name, hook in hooks.items()}
    before = {target: _find(target) for target in targets}
    for target, hook in targets.items():
        kind = HookType.REPLACE if isinstance(hook, type) else HookType.AROUND
        HookRegistry.register(target, hook, kind)
    HookRegistry.apply_hooks()
    if missed := [target for target in targets if _find(target) is before[target]]:
        raise akv.ConfigError(
            f"akv's hook on {' and '.join(missed)} did not take, and akv is not safe without it. "
            "If another plug-in hooks the same name, leave that one out of SGLANG_PLUGINS"
        )


def _find(target: str) -> object:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return None
