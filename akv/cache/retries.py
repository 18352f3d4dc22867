"""Repeating a step that must not be given up."""

import time
from collections.abc import Callable

from akv.errors import error_text
from akv.log import log
from akv.pauses import pauses


def persist(step: Callable[[], None], event: str) -> None:
    """Call `step` until it succeeds, and log each failure as `event`. This blocks the thread."""
    for pause in pauses():
        try:
            step()
        except Exception as error:
            log("error", event, cause=error_text(error))
            time.sleep(pause)
        else:
            return
