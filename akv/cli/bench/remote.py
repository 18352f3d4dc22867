"""The benchmark between two hosts: the one that listens runs the receiver for the other."""

from typing import Any

from akv.cli import hosts
from akv.cli.children import ChildError, spawn

WORKER = "akv.cli.bench.worker"
PATIENCE = 120.0

_CALLS = {"open_link", "open_runtime", "close_runtime", "draw", "check", "idle", "run_bare"}
_CALLS |= {"expect_akv", "await_akv", "sample_lag", "paths"}


async def listen(rendezvous: hosts.Rendezvous) -> int:
    """Serve one run."""
    rendezvous.endpoint()  # so that a mistake is reported before a worker starts
    async with spawn("receiver", WORKER, loopback=False) as child:

        async def answer(site: hosts.Site, method: str, arguments: dict[str, Any]) -> Any:
            if method == "start":
                return await child.call("start", sends=False, site=site)
            if method not in _CALLS:
                raise ChildError(f"{method!r} is not a call of the benchmark")
            return await child.call(method, **arguments)

        await hosts.listen("bench", rendezvous, answer, PATIENCE)
    return 0
