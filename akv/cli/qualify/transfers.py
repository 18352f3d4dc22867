"""The checks in which nothing goes wrong on purpose: right bytes, and the rate."""

import statistics

from akv.cli.children import ChildError, together
from akv.cli.qualify.records import Comparison, Progress
from akv.cli.qualify.steps import Check, ConnectedPair, InconclusiveError, in_mib, mode_of

_ROUNDS = 3  # after one that warms up


async def layouts(check: Check) -> str:
    """Move two requests, so that the second finds the first's bytes in the slots."""
    link = await check.link(await check.workers.local("victim"), await check.workers.keeper())
    await check.move(link, "the first request")
    size, _ = await check.move(link, "the second request")
    progress = await link.sender.ask(Progress, "progress")
    await check.note_route(link)
    check.row.figures = {"bytes": size}
    return f"2 x {in_mib(size)} MiB, {mode_of(progress)}"


async def rate(check: Check) -> str:
    """Time akv and bare NIXL on the sender's clock, since two hosts share no clock."""
    link = await check.link(await check.workers.local("victim"), await check.workers.keeper())
    rounds = [await check.move(link, "a request") for _ in range(1 + _ROUNDS)]
    await check.note_route(link)
    await check.close()
    ours = _median_gbps(rounds)
    check.row.figures = {"bytes": rounds[0][0], "akv_gbps": ours}
    try:
        bare, contiguous = await _bare_rates(check, link)
    except (ChildError, InconclusiveError) as error:
        await check.workers.reset()  # nothing else ends a bare write
        return f"{ours:.3g} GB/s; bare NIXL is left out: {error}"
    check.row.figures |= {"nixl_gbps": bare, "contiguous_gbps": contiguous}
    return f"{ours:.3g} GB/s; bare NIXL {bare:.3g}; contiguous {contiguous:.3g}"


async def _bare_rates(check: Check, link: ConnectedPair) -> tuple[float, float]:
    sender, receiver = link.sender, link.receiver
    await sender.call("open_bare")
    await sender.call("connect_bare", **await receiver.ask(dict[str, object], "open_bare"))

    async def write(contiguous: bool) -> tuple[int, float]:
        await receiver.call("blank")
        await check.draw(link, next(check.workers.seeds))
        seconds, found = await together(
            sender.ask(float, "write_bare", contiguous=contiguous),
            receiver.ask(Comparison, "receive_bare", contiguous=contiguous, mark=link.mark),
            finish=True,
        )
        if found.wrong or found.outside:
            raise InconclusiveError("it delivered wrong bytes")
        return found.size, seconds

    scattered = [await write(contiguous=False) for _ in range(1 + _ROUNDS)]
    whole = [await write(contiguous=True) for _ in range(1 + _ROUNDS)]
    for side in sender, receiver:
        await side.call("close_bare")
    return _median_gbps(scattered), _median_gbps(whole)


def _median_gbps(rounds: list[tuple[int, float]]) -> float:
    return statistics.median(size / seconds / 1e9 for size, seconds in rounds[1:])
