"""The steps that the checks share, and the two ways in which a check can end badly."""

from typing import NamedTuple

from akv.cli.children import together
from akv.cli.qualify.crew import WorkerHandle, WorkerSet
from akv.cli.qualify.marks import Mark
from akv.cli.qualify.records import Comparison, Ending, PathTaken, Progress, Row


class BrokenGuaranteeError(Exception):
    """akv has been seen to break a guarantee."""


class InconclusiveError(Exception):
    """The check could not be set up, so it shows nothing either way."""


class ConnectedPair(NamedTuple):
    """A sender and a receiver that have made first contact, and the mark of the sender's bytes."""

    sender: WorkerHandle
    receiver: WorkerHandle
    source: str
    mark: Mark


class Check:
    """One check on one path. It fills in `row` as it goes, so that a failed check has details."""

    def __init__(self, workers: WorkerSet, row: Row, layout: str) -> None:
        self.workers, self.row, self._path, self._layout = workers, row, row.path, layout
        self._open: list[WorkerHandle] = []

    async def link(
        self, sender: WorkerHandle, receiver: WorkerHandle, mark: Mark = Mark.SENDER
    ) -> ConnectedPair:
        """Start the runtimes that are not open yet, and connect the two."""
        marks = {sender: mark} | ({} if receiver in self._open else {receiver: Mark.BLANK})
        how = {"path": self._path, "layout": self._layout}
        opening = (each.ask(str, "open", mark=marks[each], **how) for each in marks)
        source, *_ = await together(*opening, finish=True)
        self._open += marks
        await receiver.call("connect", source=source)
        link = ConnectedPair(sender, receiver, source, mark)
        await self.note_route(link)
        return link

    async def note_route(self, link: ConnectedPair) -> None:
        """Record the path and the network. All the connections of a check must use the same."""
        route, row = await link.sender.ask(PathTaken, "route"), self.row
        if route.paths != [self._path]:
            raise InconclusiveError(f"it was meant for {self._path}, and used {route.paths}")
        network = " and ".join(route.networks)
        if row.network not in ("none", network):
            raise InconclusiveError(f"its network changed from {row.network} to {network}")
        row.network, row.fallback = network, row.fallback or route.fallback
        row.lanes = sorted({*row.lanes, *route.lanes})

    async def draw(self, link: ConnectedPair, seed: int) -> None:
        digests = [await each.call("draw", seed=seed) for each in (link.sender, link.receiver)]
        if digests[0] != digests[1]:
            raise InconclusiveError("the two hosts chose different pages: give both the same NumPy")

    async def start(
        self,
        link: ConnectedPair,
        seed: int,
        *,
        hold: bool = False,
        reuser: WorkerHandle | None = None,
    ) -> None:
        """Post the receive and then the send. `reuser` overwrites its pages on their release."""
        await self.draw(link, seed)
        request = {"key": f"request {next(self.workers.seeds)}", "source": link.source}
        await link.receiver.call("start", **request, reuse=reuser is link.receiver)
        await link.sender.call("start", **request, hold=hold, reuse=reuser is link.sender)

    async def hold(
        self, link: ConnectedPair, seed: int, reuser: WorkerHandle | None = None
    ) -> tuple[Progress, int]:
        """Start a request, and prove that it is halfway. Return also the bytes that have landed."""
        await self.start(link, seed, hold=True, reuser=reuser)
        progress = await link.sender.ask(Progress, "halfway")
        if not progress.held and progress.posted >= progress.size:
            raise InconclusiveError("the request took one write, which has no halfway: raise --mib")
        if not progress.held:
            error = (await link.sender.ask(Ending, "finish")).error
            raise InconclusiveError(f"the request did not get halfway: {error}")
        landed = await link.receiver.ask(int, "landed", mark=link.mark)
        if not 0 < landed < progress.size:
            raise InconclusiveError(f"{landed:,} of {progress.size:,} bytes had landed at halfway")
        return progress, landed

    async def complete(
        self, link: ConnectedPair, what: str, on_error: type[Exception] = InconclusiveError
    ) -> tuple[int, float]:
        """See a healthy request to its end. Return its bytes and its sender's seconds."""
        received, found = await link.receiver.ask(
            tuple[Ending, Comparison], "verify", mark=link.mark
        )
        if received.error is not None:
            kind = BrokenGuaranteeError if received.corrupt else on_error
            raise kind(f"{what} failed: {received.error}")
        require_right(found, what)
        sent = await link.sender.ask(Ending, "finish")
        if sent.error is not None:
            raise on_error(f"{what} failed at its sender: {sent.error}")
        if not (sent.released and received.released):
            raise BrokenGuaranteeError(f"{what} succeeded, and its pages did not come back")
        return found.size, sent.seconds

    async def move(
        self, link: ConnectedPair, what: str, on_error: type[Exception] = InconclusiveError
    ) -> tuple[int, float]:
        """Move a new request into a blank pool."""
        await link.receiver.call("blank")
        await self.start(link, next(self.workers.seeds))
        return await self.complete(link, what, on_error)

    def forget(self, worker: WorkerHandle) -> None:
        self._open.remove(worker)

    async def close(self) -> None:
        closing, self._open = self._open, []
        await together(*(worker.call("close") for worker in closing), finish=True)


def require_right(found: Comparison, what: str) -> None:
    problems = [f"{found.wrong:,} of its {found.size:,} bytes are wrong"] * bool(found.wrong)
    problems += [f"{found.outside:,} bytes outside it have changed"] * bool(found.outside)
    if problems:
        raise BrokenGuaranteeError(f"{what} succeeded, but {' and '.join(problems)}")


def mode_of(progress: Progress) -> str:
    return "staged" if progress.staged else "in place"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def in_mib(size: int) -> str:
    return f"{size / 2**20:.3g}" if size < 100 << 20 else f"{size / 2**20:.0f}"
