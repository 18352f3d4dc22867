"""A paged cache for transformers models, whose own cache is a few tensors for each layer."""

from akv.integrations.transformers.paged import PagedKV

__all__ = ["PagedKV"]
