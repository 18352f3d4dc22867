"""The engine's KV tensors, as akv sees them."""

from collections.abc import Sequence

import torch

from akv.cache.lender import Lender
from akv.cache.views import Layers, View, describe, split
from akv.errors import LayoutError
from akv.ticket import is_count


class Cache:
    """A paged KV cache in tensors that the engine owns. Build one with `from_tensors`.

    Make one `Cache` for a set of tensors and share it: it is where leases are counted.
    """

    def __init__(self, views: Sequence[View]) -> None:
        self._views = tuple(views)
        self._layout = describe(views)
        self._lender = Lender(self._layout.pages)

    @classmethod
    def from_tensors(cls, layers: Layers, axes: str, *, first_layer: int = 0) -> "Cache":
        """Describe tensors in place. Nothing is copied, and addresses come from the strides.

        Args:
            layers: A tensor for each layer, a (key, value) pair for each layer, or one tensor with
                a `layer` axis.
            axes: The tensors' axes in order, such as `"kv page token head dim"`. `page` and `token`
                (the position in a page) are required, and `kv` separates keys from values. Other
                names are free, and peers must agree on them.
            first_layer: The model's number for the first of these layers, on a pipeline stage.

        Raises:
            LayoutError: The tensors do not fit `axes`, disagree on their pages, or overlap.
        """
        if not is_count(first_layer):
            raise LayoutError(f"first_layer must be an integer of at least 0, not {first_layer!r}")
        return cls(split(layers, axes, int(first_layer)))

    @property
    def pages(self) -> int:
        """How many pages the cache has."""
        return self._layout.pages

    @property
    def page_tokens(self) -> int:
        """How many tokens a page holds."""
        return self._layout.page_tokens

    @property
    def page_bytes(self) -> int:
        """The size of one page, over all layers."""
        return self._layout.page_bytes

    @property
    def device(self) -> torch.device:
        return self._views[0].tensor.device

    @property
    def leased_pages(self) -> int:
        """How many pages a transfer may still touch."""
        return int(self._lender.leased().sum())

    def __repr__(self) -> str:
        return (
            f"<akv.Cache of {self.pages} pages, {self.page_tokens} tokens and "
            f"{self.page_bytes} bytes each, on {self.device}>"
        )
