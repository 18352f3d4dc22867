"""What a run is asked to do, and the part of the user's own options that applies to it."""

from typing import Any, NamedTuple

from akv.options import load_options


class Limits(NamedTuple):
    """How long a run waits, in seconds.

    Attributes:
        step: For each thing that a worker waits for, such as a connection or a transfer.
        release: For memory to come back.
        quiet: For a late byte, once its writer has had its chance.
    """

    step: float
    release: float
    quiet: float

    @property
    def call(self) -> float:
        """The wait for a worker's answer. Only a worker that has hung takes this long."""
        return self.step + 2 * max(self.step, self.release) + self.quiet

    @property
    def start(self) -> float:
        """The wait for a worker to start, which the first time includes importing torch."""
        return 10 * self.step


class Setup(NamedTuple):
    """A host's own options, as plain data for its workers. None of them comes from the other host.

    Attributes:
        ignored: The names of the options that cannot apply to a qualification.
    """

    device: str
    transport: str
    transport_options: dict[str, str]
    settings: dict[str, Any]
    ignored: list[str]


def load_setup(config: str | None, device: str) -> Setup:
    """Load the options. The workers choose their addresses, ports and peers, and open no store."""
    options = load_options(config)
    transport, settings = options.pop("transport", "nixl"), vars(options.pop("settings"))
    transport_options = dict(options.pop("transport_options", {}))
    ignored = sorted(options) + ["port"] * (transport_options.pop("port", None) is not None)
    return Setup(device, transport, transport_options, settings, ignored)
