"""Checking what a caller gives a lookup, a fetch or a publish."""

import numpy as np

from akv.cache.internals import CacheInternals
from akv.cache.layout import NO_PAGE, Tables
from akv.cache.pages import Pages, destination_tables, page_numbers, page_table, tables_in
from akv.errors import ConfigError, PageError
from akv.prefix.prompt import Prompt
from akv.ticket import is_count


def count_of(cache: CacheInternals, prompt: Prompt, tokens: int | None) -> int:
    if not isinstance(prompt, Prompt):
        raise ConfigError(f"expected an akv.Prompt, not a {type(prompt).__name__}")
    count = _up_to("tokens", len(prompt) if tokens is None else tokens, len(prompt))
    if cache.max_tokens is not None and count > cache.max_tokens:
        raise PageError(f"{prompt!r} needs {count} tokens, and max_tokens is {cache.max_tokens}")
    return count


def to_fetch(
    cache: CacheInternals, pages: Pages, tokens: int, have: int, step: int
) -> tuple[Tables, int]:
    """Return the pages to be written, and how many tokens they reach."""
    layout, have = cache.layout, _up_to("have", have, tokens)
    tables = {}
    for given, group in zip(tables_in(pages, layout), layout.groups, strict=True):
        tables[group.name] = table = page_numbers(given, group, group.pages_for(tokens))
        tokens = min(tokens, len(table) * (group.page_tokens or tokens))
    if (target := tokens - tokens % step) <= have:
        return (), have
    return destination_tables(tables, layout, cache.leases.spaces, target, have)[0], target


def to_publish(
    cache: CacheInternals, pages: Pages, tokens: int, have: int, history: int, step: int
) -> Tables:
    """Return the complete pages from `have` on, and the state if `tokens` is a boundary."""
    have, history = _up_to("have", have, tokens), _up_to("history", history, tokens)
    tables = []
    for given, group in zip(tables_in(pages, cache.layout), cache.layout.groups, strict=True):
        if size := group.page_tokens:
            start, stop = have - have % size, tokens - tokens % size
        else:
            start, stop = 0, 0 if tokens % step or have == tokens else tokens
        table = page_table(given, group, history, start, stop)
        table[: group.entries(start, stop).start] = NO_PAGE
        tables.append(table if start < stop else np.empty(0, np.int64))
    return tuple(tables)


def _up_to(name: str, value: int, most: int) -> int:
    if not is_count(value) or value > most:
        raise PageError(f"{name} must be an integer from 0 to {most}, not {value!r}")
    return int(value)
