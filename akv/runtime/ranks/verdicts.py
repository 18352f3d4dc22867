"""Combining what each rank knows about its transfers into one verdict for all ranks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import anyio.lowlevel
import msgspec

from akv.errors import AkvError, ConfigError, TransferCancelledError
from akv.outcomes import Result
from akv.protocol.messages import Failure
from akv.ticket import Ticket
from akv.transfers.table import TransferRecord
from akv.transfers.transfer import Transfer

_KINDS = "send", "receive", "fetch", "publish"
_PER_TURN = 128

_Key = tuple[str, Ticket, int]
"""A transfer's kind, its ticket, and its call number, which tells a retry from the first try."""


@dataclass(frozen=True)
class Verdict:
    """Where one request stands on all the ranks that serve it.

    Attributes:
        ticket: The request.
        ended: It has succeeded on every rank, or failed on one. That never changes.
        error: Why it failed, with the rank, or `None`.
        released: It has ended, and no rank's pages can be touched any more.
        tokens: After a success, the least `Result.tokens` of any rank, which holds for all.
        transfer: This rank's part, or `None` if this rank listed none.
    """

    ticket: Ticket
    ended: bool
    error: AkvError | None
    released: bool
    tokens: int
    transfer: Transfer | None


class _RankState(msgspec.Struct, array_like=True, gc=False):
    done: bool
    released: bool
    failure: Failure | None = None
    tokens: int = 0
    agreed: bool = False  # the failure is that of an earlier verdict


class RankReport(msgspec.Struct):
    """What one rank knows about its transfers."""

    states: list[tuple[_Key, _RankState]]
    unlisted: set[_Key]  # transfers that the caller did not list, and that are not released


class Agreement:
    """One call of `Runtime.agree`, on one rank."""

    def __init__(
        self, transfers: Iterable[Transfer], unreleased: Iterable[TransferRecord], rank: int
    ) -> None:
        self._own: dict[_Key, Transfer] = {}
        for transfer in transfers:
            if not isinstance(transfer, Transfer) or transfer.internals.kind not in _KINDS:
                raise ConfigError(f"ranks agree on transfers of pages, not on {transfer!r}")
            self._own[_key(transfer.internals)] = transfer
        self.report = RankReport(
            [(key, _state_of(transfer.internals, rank)) for key, transfer in self._own.items()],
            {_key(each) for each in unreleased if each.kind in _KINDS} - self._own.keys(),
        )

    async def verdicts(self, reports: Mapping[int, RankReport]) -> list[Verdict]:
        """Judge each request, and end this rank's part in those that have failed."""
        states = {rank: dict(report.states) for rank, report in reports.items()}
        verdicts: list[Verdict] = []
        for key in dict.fromkeys(key for listed in states.values() for key in listed):
            _, ticket, _ = key
            parts = [
                listed.get(key) or _missing(key, rank, reports[rank])
                for rank, listed in states.items()
            ]
            failure = max(parts, key=lambda part: (part.agreed, part.failure is not None)).failure
            ended = failure is not None or all(part.done for part in parts)
            if (own := self._own.get(key)) is not None and failure is not None:
                own.internals.agreed_failure = failure
                if own.internals.cancel is not None:
                    own.internals.cancel(failure)
            error = failure.error(str(ticket)) if failure else None
            released = ended and all(part.released for part in parts)
            tokens = 0 if failure else min(part.tokens for part in parts)
            verdicts.append(Verdict(ticket, ended, error, released, tokens, own))
            if len(verdicts) % _PER_TURN == 0:
                await anyio.lowlevel.checkpoint()
        return verdicts


def _key(record: TransferRecord) -> _Key:
    return record.kind, record.ticket, record.call_number


def _state_of(record: TransferRecord, rank: int) -> _RankState:
    state = _RankState(record.outcome is not None, record.released)
    if record.agreed_failure is not None:
        state.failure, state.agreed = record.agreed_failure, True
    elif isinstance(error := record.outcome, AkvError):
        cause = str(error).removeprefix(str(record.ticket))
        state.failure = Failure.of(type(error), f"it failed on rank {rank}{cause}", error.retry)
    elif isinstance(record.outcome, Result):
        state.tokens = record.outcome.tokens
    return state


def _missing(key: _Key, rank: int, report: RankReport) -> _RankState:
    failure = Failure.of(TransferCancelledError, f"rank {rank} has listed no such {key[0]}")
    return _RankState(True, key not in report.unlisted, failure)
