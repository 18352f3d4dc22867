"""Why a fetch or a publish succeeded with fewer tokens than it could have."""

from typing import Literal

Shortfall = Literal[
    "store_failed",  # a store is down, full, late or closed
    "damaged",  # an entry could not be read
    "timeout",  # the fetch's own
    "pages_needed",  # the publish gave way to an allocation or a shrink
    "overloaded",  # the runtime is at `max_sends` or `max_receives`, or a store at `lease_bytes`
    "shortage",  # the process lacked a thread, a descriptor or memory
    "drain",
    "no_store",  # none takes publishes, or the prompt has no name
]
