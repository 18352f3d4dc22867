"""What supervisor and worker share. Only workers import akv, which takes seconds."""

from dataclasses import dataclass, field

PATHS = "local", "tcp", "plain"  # the keys of `tests.support.workers.PATHS`
SETTLE_WITHIN = 15.0


@dataclass(frozen=True)
class Config:
    name: str
    path: str
    listen: str
    pages: int
    settings: dict
    options: dict = field(default_factory=dict)  # more arguments for the runtime
    namespace: int | None = None
    free_on_timeout: bool = False
    verbose: bool = False
