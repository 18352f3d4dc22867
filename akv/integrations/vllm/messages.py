"""What vLLM carries between the connector's scheduler side and its workers."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1 import base

import akv
from akv.integrations.vllm.layout import Tables


@dataclass
class Expect:
    ticket: akv.Ticket


@dataclass
class Decline:
    ticket: akv.Ticket
    timeout: float


@dataclass
class Send:
    request: str
    ticket: akv.Ticket
    pages: Tables


@dataclass
class Receive:
    request: str
    ticket: akv.Ticket
    pages: Tables
    have: int


@dataclass
class Fetch:
    request: str
    prompt: akv.Prompt
    pages: Tables
    have: int
    tokens: int


@dataclass
class Publish:
    number: int
    prompt: akv.Prompt
    pages: Tables
    have: int
    tokens: int
    history: int


Order = Expect | Decline | Send | Receive | Fetch | Publish


@dataclass
class Orders(base.KVConnectorMetadata):
    """One step's calls. Every rank makes them all, in this order."""

    orders: list[Order]


@dataclass
class Report(base.KVConnectorWorkerMetadata):
    """What vLLM has no field for. Each rank reports each order once."""

    fetched: list[tuple[str, int]] = field(default_factory=list)  # a request, and its tokens
    published: list[int] = field(default_factory=list)

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.fetched + other.fetched, self.published + other.published)


@dataclass
class Introduction(base.KVConnectorHandshakeMetadata):
    sources: tuple[str, ...]
    catalog: bytes
