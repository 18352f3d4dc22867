"""A paged cache for transformers models, whose own cache is a few tensors for each layer."""

from akv.integrations.transformers.paged import PagedKV
from akv.integrations.transformers.watched import cache_argument

__all__ = ["PagedKV", "cache_argument"]
