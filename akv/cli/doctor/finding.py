"""What a check reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "error"]
    detail: str
    remedy: str | None = None
