"""What became of an order, on one rank and on all of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import akv


@dataclass
class Report:
    """What became of an order. An order with pages gets exactly one report with `released` true.

    An order that fails while its pages are still held gets one more report before that, so that the
    engine can fail the request at once.

    Attributes:
        name: The order's name.
        released: Whether the pages may be reused.
        error: Why the order failed, or `None`.
        tokens: How many leading tokens a receive or a fetch has put in the pages.
        aux: The payload that a receive has brought.
        bytes: How many bytes of cache a successful order has moved.
    """

    name: str
    released: bool
    error: akv.AkvError | None = None
    tokens: int = 0
    aux: Any = None
    bytes: int = 0


class Aggregator:
    """Merges the reports of an engine's ranks, in a scheduler that hears from all of them."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._heard: dict[str, list[Report]] = {}

    def add(self, reports: Iterable[Report]) -> list[Report]:
        """Return one report for each order that the last of the ranks has now released.

        The order has failed if it failed on any rank, and its tokens are those that all ranks have.
        """
        merged = []
        for report in reports:
            if not report.released:
                continue
            heard = self._heard.setdefault(report.name, [])
            heard.append(report)
            if len(heard) == self._ranks:
                del self._heard[report.name]
                error = next((each.error for each in heard if each.error), None)
                tokens = min(each.tokens for each in heard)
                size = sum(each.bytes for each in heard)
                merged.append(Report(report.name, True, error, tokens, report.aux, size))
        return merged
