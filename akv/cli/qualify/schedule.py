"""Running the checks on a path, one after another, so that a failed check spoils no other."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection

from akv.cli.children import ChildError
from akv.cli.qualify import faults, transfers
from akv.cli.qualify.crew import WorkerSet
from akv.cli.qualify.records import Row
from akv.cli.qualify.steps import BrokenGuaranteeError, Check, InconclusiveError
from akv.cli.terminal import progress

_FAULTS = {
    "frozen-writer": faults.frozen_writer,
    "killed-writer": faults.killed_writer,
    "frozen-receiver": faults.frozen_receiver,
}


async def rows_of(
    workers: WorkerSet, path: str, checks: Collection[str], models: list[str]
) -> AsyncIterator[Row]:
    if "layouts" in checks:
        for model in models:
            yield await _run(workers, transfers.layouts, Row("layouts", model, path), model)
    for name, fault in _FAULTS.items():
        for ranges in ("large", "small") if name in checks else ():
            yield (row := await _run(workers, fault, Row(name, f"{ranges} ranges", path), ranges))
            if row.case == "staged":  # if even large ranges are, this path stages everything
                break
    if "rate" in checks:
        for model in models[0], models[-1]:  # with ranges of 4 and of 72 KiB
            row = await _run(workers, transfers.rate, Row("rate", model, path), model)
            if row.status == "passed":
                row.status = "measured"
            yield row


async def _run(
    workers: WorkerSet, body: Callable[[Check], Awaitable[str]], row: Row, layout: str
) -> Row:
    progress(f"{row.path}: {row.check}, {row.case}")
    await workers.keeper()  # a worker that cannot start ends the run, and not just this check
    await workers.local("victim")
    check = Check(workers, row, layout)
    try:
        detail = await body(check)
        await check.close()
    except (BrokenGuaranteeError, InconclusiveError, ChildError) as error:
        row.status = "failed" if isinstance(error, BrokenGuaranteeError) else "inconclusive"
        row.detail = str(error)
        await workers.reset()  # they may be frozen, or hold memory
    else:
        row.status, row.detail = "passed", detail
    return row
