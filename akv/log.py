"""Logging through structlog, to wherever the host program wants it and never to stdout unasked."""

import logging
from typing import Literal

import structlog

_LEVELS = logging.getLevelNamesMapping()
_stdlib = logging.getLogger("akv")
_render = structlog.processors.KeyValueRenderer(key_order=["event"])


def wanted(level: int) -> bool:
    """Whether an event of this level may be logged. Ask before building a frequent event."""
    return structlog.is_configured() or _stdlib.isEnabledFor(level)


def log(level: Literal["debug", "info", "warning", "error"], event: str, **fields: object) -> None:
    # structlog's own default prints everything to standard output. Until the host configures it,
    # events go to the standard library, whose default is warnings on standard error.
    if structlog.is_configured():
        try:
            getattr(structlog.get_logger("akv"), level)(event, **fields)
        except Exception:  # a faulty processor must not stop a release
            _stdlib.exception("structlog could not handle the event %r", event)
    elif _stdlib.isEnabledFor(number := _LEVELS[level.upper()]):
        _stdlib.log(number, "%s", _render(_stdlib, level, {"event": event, **fields}))
