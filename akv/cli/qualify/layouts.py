"""The caches that are moved: real models', and two whose ranges decide how a write travels."""

from akv.cli.bench.models import MODELS, ModelShape

_FEW_RANGES = 32  # akv stages a request for its ranges only if it has more than 64


def layout_of(name: str, request_bytes: int) -> ModelShape:
    """Return the layout of the model with this name, or one with "large" or "small" ranges.

    Large ranges go in place on any path that allows it. Small ones, of 1 KiB, are staged unless the
    settings forbid that.
    """
    if name == "large":
        elements = request_bytes // _FEW_RANGES // 2
        return ModelShape(4, {"page": 1, "token": 16, "dim": elements // 16}, whole=2)
    if name == "small":
        return ModelShape(64, {"page": 1, "token": 4, "dim": 128}, whole=2)
    return MODELS[name]
