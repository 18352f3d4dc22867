"""Writing to the terminal: results go to standard output, and all else to standard error."""

import json
import sys


def printable(text: str) -> str:
    """Escape control characters, so that a prompt or a reply cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def progress(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(report: object) -> None:
    print(json.dumps(report), flush=True)
