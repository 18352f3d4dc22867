"""Naming pages for akv's stores from SGLang's hashes of them.

akv names a page by all the token ids up to its end, and SGLang gives a storage back end no tokens.
It gives a SHA-256 for each page, which covers that page's tokens and the hash before it. So in the
prompt that akv sees, a page's first four ids are the 256 bits of its hash, and the rest are zero.
"""

from collections.abc import Sequence

import numpy as np

import akv

_WORDS = 4  # of 64 bits in a hash


def tokens_per_row(page_size: int) -> int:
    """Return how many ids stand for each of SGLang's tokens, so that a small page has room."""
    return -(-_WORDS // page_size)


def prompt_of(hashes: Sequence[str], page_tokens: int, weights: str, *, more: bool) -> akv.Prompt:
    """Return the prompt whose pages have these hashes, under the weights with this name.

    With `more`, the prompt goes on for another page, whose hash is not known yet.
    """
    ids = np.zeros((len(hashes) + more, page_tokens), "<i8")
    words = np.frombuffer(bytes.fromhex("".join(hashes)), "<i8")
    ids[: len(hashes), :_WORDS] = words.reshape(len(hashes), _WORDS)
    return akv.Prompt(ids.ravel(), salt=weights, key="HiCache")
