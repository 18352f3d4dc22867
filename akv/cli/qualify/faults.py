"""The checks that freeze or kill a worker in the middle of a request."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress

from akv.cli.children import ChildError
from akv.cli.qualify.crew import Local, Member
from akv.cli.qualify.marks import Mark
from akv.cli.qualify.records import Comparison, Ending, Progress, Return, Strays
from akv.cli.qualify.trial import (
    BrokenGuaranteeError,
    InconclusiveError,
    Link,
    Trial,
    counted,
    in_mib,
    mode_of,
    require_right,
)


async def frozen_writer(trial: Trial) -> str:
    """The writer thaws while a neighbour's request is halfway into the pages that it was given."""
    victim, keeper = await trial.crew.local("victim"), await trial.crew.keeper()
    link, beside, seed, halfway = await _writer_halfway(trial, victim, keeper)
    async with _frozen(trial, victim) as thawed:
        back = await _take_back(trial, keeper, writer_lives=True)
        slots = not back.held
        await _require_no_strays(keeper, Mark.SENDER, slots, "while the writer was frozen")
        await trial.hold(beside, seed)
    if not thawed.result():
        raise InconclusiveError("the thawed writer did not post its write")
    sent = await victim.ask(Ending, "finish")
    await _require_no_strays(keeper, Mark.SENDER, slots, "after the thaw")
    await _finish_neighbour(trial, beside, slots)
    if not sent.released:
        raise BrokenGuaranteeError("the thawed writer's own pages did not come back")
    await _require_nothing_held(keeper)
    await trial.move(link, "the thawed writer's next request", BrokenGuaranteeError)
    await trial.note_route(link)
    return f"{halfway}; {_back_in(back)}; no late byte"


async def killed_writer(trial: Trial) -> str:
    """The writer dies just after it has posted a write, whose bytes the network may still have."""
    victim, keeper = await trial.crew.local("victim"), await trial.crew.keeper()
    _, beside, seed, halfway = await _writer_halfway(trial, victim, keeper)
    await _kill(trial, victim)
    back = await _take_back(trial, keeper, writer_lives=False)
    await _require_no_strays(keeper, Mark.SENDER, True, "after the writer's death")
    await trial.start(beside, seed)
    await _finish_neighbour(trial, beside, True)
    return f"{halfway}; {_back_in(back)}; no late byte"


async def frozen_receiver(trial: Trial) -> str:
    """The sender writes on until it can go no further, gives up, and overwrites its pages."""
    victim, keeper = await trial.crew.local("victim"), await trial.crew.keeper()
    link = await trial.link(keeper, victim)
    await victim.call("reuse_slots")  # new memory may hold anything
    halfway = _note_halfway(trial, *await trial.hold(link, next(trial.crew.seeds), keeper))
    async with _frozen(trial, victim):
        last = await keeper.ask(Progress, "write_on")
        if last.held:
            raise InconclusiveError("the sender posted no write to the frozen receiver")
        trial.row.figures["pending_writes"] = last.pending
        back = await _take_back(trial, keeper, writer_lives=True)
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
    trial: Trial, victim: Member, keeper: Member
) -> tuple[Link, Link, int, str]:
    """Return its link, the neighbour's, the seed that draws its pages again, and where it is."""
    link = await trial.link(victim, keeper)
    beside = await trial.link(await trial.crew.local("neighbour"), keeper, Mark.NEIGHBOUR)
    seed = next(trial.crew.seeds)
    return link, beside, seed, _note_halfway(trial, *await trial.hold(link, seed, keeper))


def _note_halfway(trial: Trial, progress: Progress, landed: int) -> str:
    trial.row.case = mode_of(progress)
    trial.row.figures |= {"bytes": progress.size, "landed_bytes": landed}
    return f"at {in_mib(landed)} of {in_mib(progress.size)} MiB"


@asynccontextmanager
async def _frozen(trial: Trial, victim: Local) -> AsyncIterator[asyncio.Future[object]]:
    """Yield its answer, which is there on exit. After an error it stays frozen, to be killed."""
    thawed = asyncio.ensure_future(victim.process.call("freeze"))
    try:
        await _within(trial, "freeze", victim.process.frozen())
        yield thawed
        victim.process.thaw()
        await _within(trial, "thaw", thawed)
    finally:
        thawed.cancel()
        await asyncio.gather(thawed, return_exceptions=True)


async def _kill(trial: Trial, victim: Local) -> None:
    with suppress(ChildError):
        await victim.call("die")
        raise InconclusiveError("the writer did not post its last write")
    await _within(trial, "exit", exiting := asyncio.ensure_future(victim.process.process.wait()))
    if exiting.result() != -signal.SIGKILL:
        raise InconclusiveError(f"the writer exited with {exiting.result()} before it was killed")
    trial.forget(victim)
    await trial.crew.dismiss(victim.name)


async def _within(trial: Trial, verb: str, event: Awaitable[object]) -> None:
    try:
        await asyncio.wait_for(event, trial.crew.limits.call)
    except TimeoutError:
        raise InconclusiveError(f"the victim did not {verb} in time: raise --timeout") from None


async def _take_back(trial: Trial, keeper: Member, *, writer_lives: bool) -> Return:
    """Cancel its request. It overwrites the pages as they come back, and then the slots."""
    back = await keeper.ask(Return, "take_back", writer_lives=writer_lives)
    if back.seconds is None or (back.held and not back.awaits_writer):
        memory, limit = "pages" if back.seconds is None else "slots", trial.crew.limits.release
        raise BrokenGuaranteeError(
            "; ".join([f"the {memory} did not come back within {limit:g} s", *back.held])
        )
    trial.row.figures["release_seconds"] = back.seconds
    if not back.held:
        await keeper.call("reuse_slots")
    return back


def _back_in(back: Return) -> str:
    return f"pages back in {back.seconds:.1f} s" + ", slots on the thaw" * bool(back.held)


async def _finish_neighbour(trial: Trial, beside: Link, slots: bool) -> None:
    """It also drives the keeper's transport, without which some let no late byte land."""
    await beside.sender.call("go_on")
    await trial.complete(beside, "a neighbour's request into the same pages", BrokenGuaranteeError)
    await _require_no_strays(beside.receiver, Mark.SENDER, slots, "after a neighbour's request")


async def _require_no_strays(receiver: Member, mark: Mark, slots: bool, when: str) -> None:
    found = await receiver.ask(Strays, "strays", mark=mark, slots=slots)
    counts = {"pages": found.pages, "slots": found.slots}
    if places := [f"{counted(n, 'late byte')} in the {at}" for at, n in counts.items() if n]:
        raise BrokenGuaranteeError(f"{' and '.join(places)}, {when}")


async def _require_nothing_held(member: Member) -> None:
    if held := await member.ask(list[str], "still_held"):
        raise BrokenGuaranteeError("; ".join(["memory is still held after the thaw", *held]))
