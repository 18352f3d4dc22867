"""How threads that move bytes share a core with the host's loop."""

import os
from contextlib import suppress


def defer_to_loop() -> None:
    """Keep the calling thread from preempting the loop that wakes it. Its CPU share is unchanged.

    Otherwise, handing a thread a long copy can take the loop's core for a whole time slice.
    """
    with suppress(OSError):  # a sandbox may forbid it, and it is only a hint
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
