"""An SGLang plug-in for the places where SGLang takes a GPU for granted."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def register():
    # SGLang's own NIXL back end has no setting for a cache that is in host memory.
    target = "sglang.srt.disaggregation.nixl.transport._mem_kind"
    HookRegistry.register(target, lambda device: "DRAM", HookType.REPLACE)
