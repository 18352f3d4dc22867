"""Prompts that share heads, and what each of their pages must hold."""

from typing import NamedTuple

import numpy as np

from tests.chaos.memory import PAGE_TOKENS, stamps_of

HEAD_PAGES = 16


class Text(NamedTuple):
    """The first `pages` of a prompt that repeats the token `head`, and then the token `tail`."""

    head: int
    tail: int
    pages: int

    @property
    def length(self):
        return self.pages * PAGE_TOKENS

    def tokens(self):
        return np.where(np.arange(self.length) < HEAD_PAGES * PAGE_TOKENS, self.head, self.tail)

    def stamps(self):
        """As in a model's cache, a page depends on its position and on all the tokens up to it."""
        head = stamps_of("head", self.head, HEAD_PAGES)
        tail = stamps_of(f"tail of {self.head}", self.tail, self.pages)
        return np.concatenate([head, tail])[: self.pages]
