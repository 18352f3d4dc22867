"""Running the checks on a path, one after another, so that one's failure spoils no other."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection

from akv.cli.children import ChildError
from akv.cli.qualify import faults, transfers
from akv.cli.qualify.crew import Crew
from akv.cli.qualify.records import Row
from akv.cli.qualify.trial import BrokenGuaranteeError, InconclusiveError, Trial
from akv.cli.terminal import progress

_FAULTS = {
    "frozen-writer": faults.frozen_writer,
    "killed-writer": faults.killed_writer,
    "frozen-receiver": faults.frozen_receiver,
}


async def rows_of(
    crew: Crew, path: str, checks: Collection[str], models: list[str]
) -> AsyncIterator[Row]:
    if "layouts" in checks:
        for model in models:
            yield await _run(crew, transfers.layouts, Row("layouts", model, path), model)
    for name, check in _FAULTS.items():
        for ranges in ("large", "small") if name in checks else ():
            yield (row := await _run(crew, check, Row(name, f"{ranges} ranges", path), ranges))
            if row.case == "staged":  # if even large ranges are, this path stages everything
                break
    if "rate" in checks:
        for model in models[0], models[-1]:  # with ranges of 4 and of 72 KiB
            row = await _run(crew, transfers.rate, Row("rate", model, path), model)
            if row.status == "passed":
                row.status = "measured"
            yield row


async def _run(crew: Crew, check: Callable[[Trial], Awaitable[str]], row: Row, layout: str) -> Row:
    progress(f"{row.path}: {row.check}, {row.case}")
    await crew.keeper()  # a worker that cannot start ends the run, and not just this check
    await crew.local("victim")
    trial = Trial(crew, row, layout)
    try:
        detail = await check(trial)
        await trial.close()
    except (BrokenGuaranteeError, InconclusiveError, ChildError) as error:
        row.status = "failed" if isinstance(error, BrokenGuaranteeError) else "inconclusive"
        row.detail = str(error)
        await crew.reset()  # they may be frozen, or hold memory
    else:
        row.status, row.detail = "passed", detail
    return row
