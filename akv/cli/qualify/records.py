"""What the workers tell the command. The other host's answers are checked against these types."""

from typing import Any, Literal

from msgspec import Struct

Status = Literal["passed", "failed", "inconclusive", "measured"]


class Host(Struct):
    """What a host has.

    Attributes:
        paths: The paths that its options allow, the best first.
        local_paths: The paths that work only within a host.
        rdma_ports: The active ports that a worker can open.
        address: An address beyond loopback if the host has RDMA, which a runtime needs to use RDMA.
        ucx: UCX's variables in its environment.
    """

    name: str
    versions: dict[str, str]
    memory: str
    transport: str
    transport_options: dict[str, str]
    settings: dict[str, Any]
    ucx: dict[str, str]
    rdma_ports: list[str]
    address: str | None
    paths: list[str]
    local_paths: list[str]
    models: list[str]


class PathTaken(Struct):
    """The way that a sender's bytes really take, and why that is TCP if a host has RDMA."""

    paths: list[str]
    networks: list[str]
    lanes: list[str]
    fallback: str | None


class Progress(Struct):
    """How far a send has come.

    Attributes:
        size: The bytes of the whole request.
        staged: Whether its writes go into slots. If not, they go straight into the pages.
        posted: The bytes that the transport has been given.
        pending: How many posted writes the transport has not reported as done.
        held: The next write is ready, and waits to be let go.
    """

    size: int
    staged: bool = False
    posted: int = 0
    pending: int = 0
    held: bool = False


class Ending(Struct):
    """How a transfer has ended.

    Attributes:
        error: What it failed with, or that it has no outcome yet.
        seconds: From its start to its outcome.
        released: Its pages have come back.
        corrupt: It failed its checksum.
    """

    error: str | None
    seconds: float
    released: bool
    corrupt: bool = False


class Comparison(Struct):
    """A receiver's pool beside what it should hold.

    Attributes:
        wrong: The bytes of the request that differ from the sender's.
        outside: The bytes that have changed anywhere else.
    """

    size: int
    wrong: int
    outside: int


class Strays(Struct):
    """How many bytes with one mark are in a receiver's pages, and in its slots."""

    pages: int
    slots: int


class Return(Struct):
    """How the memory of a cancelled transfer has come back.

    Attributes:
        seconds: How long the pages took to come back, or `None` if they did not.
        held: What the runtime still holds after that.
        awaits_writer: On this path a slot may stay held until its writer thaws or exits.
    """

    seconds: float | None
    held: list[str]
    awaits_writer: bool


class Row(Struct):
    """The result of one check. Until a connection has opened, `path` is the one it was meant for.

    Attributes:
        case: The model, or for a fault whether the writes went "in place" or were "staged".
        figures: The numbers that `detail` has, and any others.
    """

    check: str
    case: str
    path: str
    status: Status = "inconclusive"
    detail: str = ""
    network: str = "none"
    lanes: list[str] = []
    fallback: str | None = None
    figures: dict[str, float] = {}
