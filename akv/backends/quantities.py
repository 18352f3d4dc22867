"""Sizes and durations, as people and manifests write them."""

import re
from decimal import Decimal

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_PLAIN = re.compile(rf"\+?{_NUMBER}(?:[eE][+-]?[0-9]{{1,2}})?")
_SIZE = re.compile(rf"({_PLAIN.pattern})\s?(?:([kmgtpe])(i?))?(b?)", re.IGNORECASE)
_SECONDS = {
    "ns": Decimal("1e-9"),
    **dict.fromkeys(["us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"], Decimal("1e-6")),
    "ms": Decimal("1e-3"),
    "s": Decimal(1),
    "m": Decimal(60),
    "h": Decimal(3600),
    "d": Decimal(86400),
}
_TERM = re.compile(rf"({_NUMBER})\s?({'|'.join(_SECONDS)})")
_DURATION = re.compile(rf"\+?(?:{_TERM.pattern}\s?){{1,8}}")


def parse_size(text: str) -> int:
    """Return the bytes in `4096`, `64MiB`, `1.5 TB`, or a Kubernetes quantity such as `128Mi`.

    `1G` and `1GB` are powers of 1000, and `1Gi` and `1GiB` powers of 1024.
    """
    if (match := _SIZE.fullmatch(text.strip())) is None:
        raise ValueError(f"must be a size such as 64MiB or 128Mi, not {text!r:.80}")
    number, prefix, binary, byte = match.groups("")
    power = " kmgtpe".index(prefix.lower() or " ")
    # Docker and Java read these as powers of 1024, and Kubernetes does not.
    if prefix and not binary and not byte and prefix not in "kMGTPE":
        why = "in Kubernetes, m means a thousandth" if prefix == "m" else "it has two meanings"
        raise ValueError(f"must be a size such as {number}{prefix.upper()}i, not {text!r}: {why}")
    if not power and Decimal(number) != int(Decimal(number)):
        raise ValueError(f"must be whole bytes, or have a unit as in {number}Gi, not {text!r}")
    unit: int = (1024 if binary else 1000) ** power
    return int(Decimal(number) * unit)


def parse_duration(text: str) -> float:
    """Return the seconds in `30`, `7d`, or a Go duration such as `500ms`, `1m30s` or `2h`."""
    if _PLAIN.fullmatch(text.strip()):
        return float(text)
    if not _DURATION.fullmatch(text.strip()):
        raise ValueError(f"must be a duration such as 30s, 500ms or 1m30s, not {text!r:.80}")
    return float(sum(Decimal(number) * _SECONDS[unit] for number, unit in _TERM.findall(text)))
