"""`akv qualify --listen`: running the keeper for another host, which runs the checks.

The other host chooses among fixed calls. The transport, its options, the settings and the device
are this host's own, and no process here is ever frozen.
"""

from typing import Any, Literal

import msgspec

from akv.cli import hosts
from akv.cli.children import ChildError
from akv.cli.qualify.crew import LocalWorker, WorkerSet, survey
from akv.cli.qualify.options import Limits, Setup
from akv.cli.qualify.records import Host
from akv.cli.qualify.report import VERDICTS
from akv.cli.terminal import progress

_CALLS = {"open", "close", "connect", "route", "blank", "draw", "start", "finish", "verify"}
_CALLS |= {"halfway", "landed", "write_on", "take_back", "still_held", "reuse_slots", "strays"}
_CALLS |= {"open_bare", "receive_bare", "close_bare"}


async def listen(rendezvous: hosts.Rendezvous, setup: Setup, limits: Limits) -> int:
    """Serve one run, and return the other host's exit status."""
    listener = _KeeperServer(setup, limits, await survey(setup, limits))
    try:
        await hosts.listen("qualify", rendezvous, listener.answer, 2 * limits.call)
    finally:
        await listener.dismiss()
    if listener.status is None:
        raise ChildError("the other host has left before the end of its run")
    progress(f"{VERDICTS[listener.status]}. The other host has the report.")
    return listener.status


class _KeeperServer:
    def __init__(self, setup: Setup, limits: Limits, host: Host) -> None:
        self._setup, self._limits, self._host = setup, limits, host
        self._workers: WorkerSet | None = None
        self._keeper: LocalWorker | None = None
        self.status: int | None = None

    async def answer(self, site: hosts.Site, method: str, arguments: dict[str, Any]) -> Any:
        if method == "survey":
            return msgspec.to_builtins(self._host)
        if method == "renew":
            await self._renew(site, arguments["mib"], arguments["limits"])
        elif method == "verdict":
            self.status = msgspec.convert(arguments["status"], Literal[0, 1, 2])
        elif method == "dismiss":
            await self.dismiss()
        elif method == "keeper" and arguments["call"] in _CALLS and self._keeper is not None:
            return await self._keeper.call(arguments["call"], **arguments["arguments"])
        elif method != "start":
            raise ChildError("that is not a call of a qualification")
        return None

    async def dismiss(self) -> None:
        workers, self._workers, self._keeper = self._workers, None, None
        if workers is not None:
            await workers.aclose()

    async def _renew(self, site: hosts.Site, mib: object, limits: object) -> None:
        theirs = msgspec.convert(limits, Limits)
        if not all(0 < one <= own for one, own in zip(theirs, self._limits, strict=True)):
            raise ChildError("give --listen as long a --timeout, --release-within and --watch")
        await self.dismiss()
        self._workers = WorkerSet(self._setup, site, msgspec.convert(mib, int), theirs)
        self._keeper = await self._workers.local("keeper")
