"""What vLLM carries between the connector's scheduler side and its workers."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1 import base

import akv
from akv.integrations.common import Fetch, Order, Receive, Report


class OptionalReceive(Receive):
    """A receive that only saves work, so that its failure must not fail the request."""


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):
    """What the scheduler needs to know of the runtimes. It is empty while they are stopped."""

    sources: tuple[str, ...]
    catalog: bytes


@dataclass
class Step(base.KVConnectorMetadata):
    """What every rank does in one step.

    Attributes:
        restart: All ranks start new runtimes together, because one has been stopped.
        inquire: Each rank hashes its weights, and answers with a `RankStatus`.
        before: Orders that start before the forward pass, such as loads.
        after: Orders that start after it, because they read what it computes.
        inline: A fetch whose blocks the forward pass reads.
    """

    restart: bool = False
    inquire: bool = False
    before: list[Order] = field(default_factory=list)
    after: list[Order] = field(default_factory=list)
    inline: Fetch | None = None


@dataclass
class RankStatus:
    """One rank's answer to `Step.inquire`, or its notice that the scheduler should inquire.

    Attributes:
        updated: Its weights have been written to since its last status.
        digest: In an answer, the hash of its weights, or "" if they are those that it started with.
        handshake: `None` if its runtime is stopped.
    """

    rank: int
    updated: bool
    digest: str | None
    handshake: Handshake | None


@dataclass
class RankEvents:
    """What one rank's tiers have stored and removed since its last message.

    Attributes:
        groups: In the first message of each runtime, the groups of which this rank has layers.
    """

    rank: int
    groups: tuple[str, ...] | None
    events: list[akv.StoreEvent]


@dataclass
class Feedback(base.KVConnectorWorkerMetadata):
    """What the ranks tell the scheduler, beside the request ids that vLLM itself acts on."""

    reports: list[Report] = field(default_factory=list)
    statuses: list[RankStatus] = field(default_factory=list)
    events: list[RankEvents] = field(default_factory=list)

    def aggregate(self, other: "Feedback") -> "Feedback":
        return Feedback(
            self.reports + other.reports, self.statuses + other.statuses, self.events + other.events
        )
