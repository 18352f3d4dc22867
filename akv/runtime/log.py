"""structlog events that go where the host wants them, and never to standard output by default."""

import logging
from typing import Literal

import structlog

# structlog's own default prints everything to standard output. Until the host configures it,
# events go to the standard library's "akv" logger, whose default is warnings on standard error.
_stdlib = structlog.wrap_logger(
    logging.getLogger("akv"),
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.processors.KeyValueRenderer(key_order=["event"]),
    ],
    wrapper_class=structlog.stdlib.BoundLogger,
    cache_logger_on_first_use=True,
)


def log(level: Literal["debug", "info", "warning", "error"], event: str, **fields: object) -> None:
    logger = structlog.get_logger("akv") if structlog.is_configured() else _stdlib
    getattr(logger, level)(event, **fields)
