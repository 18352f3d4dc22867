"""The checks that freeze or kill a worker in the middle of a request."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress

from akv.cli.children import ChildError
from akv.cli.qualify.crew import LocalWorker, WorkerHandle
from akv.cli.qualify.marks import Mark
from akv.cli.qualify.records import Comparison, Ending, Progress, Return, Strays
from akv.cli.qualify.steps import (
    BrokenGuaranteeError,
    Check,
    ConnectedPair,
    InconclusiveError,
    counted,
    in_mib,
    mode_of,
    require_right,
)


async def frozen_writer(check: Check) -> str:
    """The writer thaws while a neighbour's request is halfway into the pages that it was given."""
    victim, keeper = await check.workers.local("victim"), await check.workers.keeper()
    link, beside, seed, halfway = await _writer_halfway(check, victim, keeper)
    async with _frozen(check, victim) as thawed:
        back = await _take_back(check, keeper, writer_lives=True)
        slots = not back.held
        await _require_no_strays(keeper, Mark.SENDER, slots, "while the writer was frozen")
        await check.hold(beside, seed)
    if not thawed.result():
        raise InconclusiveError("the thawed writer did not post its write")
    sent = await victim.ask(Ending, "finish")
    await _require_no_strays(keeper, Mark.SENDER, slots, "after the thaw")
    await _finish_neighbour(check, beside, slots)
    if not sent.released:
        raise BrokenGuaranteeError("the thawed writer's own pages did not come back")
    await _require_nothing_held(keeper)
    await check.move(link, "the thawed writer's next request", BrokenGuaranteeError)
    await check.note_route(link)
    return f"{halfway}; {_back_in(back)}; no late byte"


async def killed_writer(check: Check) -> str:
    """The writer dies just after it has posted a write, whose bytes the network may still have."""
    victim, keeper = await check.workers.local("victim"), await check.workers.keeper()
    _, beside, seed, halfway = await _writer_halfway(check, victim, keeper)
    await _kill(check, victim)
    back = await _take_back(check, keeper, writer_lives=False)
    await _require_no_strays(keeper, Mark.SENDER, True, "after the writer's death")
    await check.start(beside, seed)
    await _finish_neighbour(check, beside, True)
    return f"{halfway}; {_back_in(back)}; no late byte"


async def frozen_receiver(check: Check) -> str:
    """The sender writes on until it can go no further, gives up, and overwrites its pages."""
    victim, keeper = await check.workers.local("victim"), await check.workers.keeper()
    link = await check.link(keeper, victim)
    await victim.call("reuse_slots")  # new memory may hold anything
    halfway = _note_halfway(check, *await check.hold(link, next(check.workers.seeds), keeper))
    async with _frozen(check, victim):
        last = await keeper.ask(Progress, "write_on")
        if last.held:
            raise InconclusiveError("the sender posted no write to the frozen receiver")
        check.row.figures["pending_writes"] = last.pending
        back = await _take_back(check, keeper, writer_lives=True)
    received, found = await victim.ask(tuple[Ending, Comparison], "verify", mark=link.mark)
    await _require_no_strays(victim, Mark.OVERWRITTEN, True, "from the sender's reused memory")
    if received.error is None:  # every byte may have left before the sender gave up
        require_right(found, "the request")
    if not received.released:
        raise BrokenGuaranteeError("the thawed receiver's own pages did not come back")
    await _require_nothing_held(victim)
    pending = f"{counted(last.pending, 'write')} pending"
    return f"{halfway}; {pending}; {_back_in(back)}; no reused byte sent"


async def _writer_halfway(
    check: Check, victim: WorkerHandle, keeper: WorkerHandle
) -> tuple[ConnectedPair, ConnectedPair, int, str]:
    """Hold the victim's request halfway.

    Return the victim's link, the neighbour's link, the seed that draws the same pages again, and
    the text that says how far the request has come.
    """
    link = await check.link(victim, keeper)
    beside = await check.link(await check.workers.local("neighbour"), keeper, Mark.NEIGHBOUR)
    seed = next(check.workers.seeds)
    return link, beside, seed, _note_halfway(check, *await check.hold(link, seed, keeper))


def _note_halfway(check: Check, progress: Progress, landed: int) -> str:
    check.row.case = mode_of(progress)
    check.row.figures |= {"bytes": progress.size, "landed_bytes": landed}
    return f"at {in_mib(landed)} of {in_mib(progress.size)} MiB"


@asynccontextmanager
async def _frozen(check: Check, victim: LocalWorker) -> AsyncIterator[asyncio.Future[object]]:
    """Freeze the victim during the body, and yield a future of its answer to `freeze`.

    If the body raises, the victim stays frozen until it is killed.
    """
    thawed = asyncio.ensure_future(victim.process.call("freeze"))
    try:
        await _within(check, "freeze", victim.process.frozen())
        yield thawed
        victim.process.thaw()
        await _within(check, "thaw", thawed)
    finally:
        thawed.cancel()
        await asyncio.gather(thawed, return_exceptions=True)


async def _kill(check: Check, victim: LocalWorker) -> None:
    with suppress(ChildError):
        await victim.call("die")
        raise InconclusiveError("the writer did not post its last write")
    await _within(check, "exit", exiting := asyncio.ensure_future(victim.process.process.wait()))
    if exiting.result() != -signal.SIGKILL:
        raise InconclusiveError(f"the writer exited with {exiting.result()} before it was killed")
    check.forget(victim)
    await check.workers.dismiss(victim.name)


async def _within(check: Check, verb: str, event: Awaitable[object]) -> None:
    try:
        await asyncio.wait_for(event, check.workers.limits.call)
    except TimeoutError:
        raise InconclusiveError(f"the victim did not {verb} in time: raise --timeout") from None


async def _take_back(check: Check, keeper: WorkerHandle, *, writer_lives: bool) -> Return:
    """Cancel the keeper's request. It overwrites its pages on their release, and then its slots."""
    back = await keeper.ask(Return, "take_back", writer_lives=writer_lives)
    if back.seconds is None or (back.held and not back.awaits_writer):
        memory, limit = "pages" if back.seconds is None else "slots", check.workers.limits.release
        raise BrokenGuaranteeError(
            "; ".join([f"the {memory} did not come back within {limit:g} s", *back.held])
        )
    check.row.figures["release_seconds"] = back.seconds
    if not back.held:
        await keeper.call("reuse_slots")
    return back


def _back_in(back: Return) -> str:
    return f"pages back in {back.seconds:.1f} s" + ", slots on the thaw" * bool(back.held)


async def _finish_neighbour(check: Check, beside: ConnectedPair, slots: bool) -> None:
    """Complete the neighbour's request, and look for late bytes again.

    The request also drives the keeper's transport. On some transports, a late byte lands only then.
    """
    await beside.sender.call("go_on")
    await check.complete(beside, "a neighbour's request into the same pages", BrokenGuaranteeError)
    await _require_no_strays(beside.receiver, Mark.SENDER, slots, "after a neighbour's request")


async def _require_no_strays(receiver: WorkerHandle, mark: Mark, slots: bool, when: str) -> None:
    found = await receiver.ask(Strays, "strays", mark=mark, slots=slots)
    counts = {"pages": found.pages, "slots": found.slots}
    if places := [f"{counted(n, 'late byte')} in the {at}" for at, n in counts.items() if n]:
        raise BrokenGuaranteeError(f"{' and '.join(places)}, {when}")


async def _require_nothing_held(worker: WorkerHandle) -> None:
    if held := await worker.ask(list[str], "still_held"):
        raise BrokenGuaranteeError("; ".join(["memory is still held after the thaw", *held]))
