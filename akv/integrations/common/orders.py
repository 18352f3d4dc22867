"""The calls that an engine makes on its runtimes, as data that a scheduler can send to each rank.

An order that has pages has a `name`, which the engine chooses and its reports repeat. The other
fields are the arguments of the `Runtime` method of the same name. A timeout that is left out is
taken from the worker's `Options`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import akv
from akv.cache.pages import Pages


@dataclass
class Send:
    name: str
    ticket: akv.Ticket
    pages: Pages
    aux: Any = None
    claim_timeout: float | None = None


@dataclass
class Open:
    """Start a stream, for `Feed` and `Finish` to fill."""

    name: str
    ticket: akv.Ticket
    claim_timeout: float | None = None


@dataclass
class Feed:
    name: str
    pages: Pages
    tokens: int | None = None
    layers: Sequence[int] | None = None


@dataclass
class Finish:
    name: str
    pages: Pages
    aux: Any = None


@dataclass
class Receive:
    name: str
    ticket: akv.Ticket
    pages: Pages
    have: int | Mapping[str, int] = 0
    tokens: int | None = None
    timeout: float | None = None


@dataclass
class Fetch:
    name: str
    prompt: akv.Prompt
    pages: Pages
    have: int
    tokens: int
    source: str | None = None


@dataclass
class Publish:
    name: str
    prompt: akv.Prompt
    pages: Pages
    have: int
    tokens: int
    history: int | None = None


@dataclass
class Cancel:
    """End an order early. It does nothing if that order has ended already."""

    name: str


@dataclass
class Expect:
    ticket: akv.Ticket


@dataclass
class Decline:
    ticket: akv.Ticket


Order = Send | Open | Feed | Finish | Receive | Fetch | Publish | Cancel | Expect | Decline
