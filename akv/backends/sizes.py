"""Sizes as people write them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([kmgt])(i?)b|b?)")


def parse_size(text: str) -> int:
    """Return the bytes in `4096`, `64MiB` or `1.5 TB`. `64M` could mean either, and is refused."""
    if (match := _SIZE.fullmatch(text.strip().lower())) is None:
        raise ValueError(f"must be a size such as 64MiB, not {text!r}")
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return int(Decimal(number) * unit)
