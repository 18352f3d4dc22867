"""The parts of an engine's adapter that do not depend on the engine. See docs/engines.md."""

from akv.integrations.common.addresses import host_of, on_loopback
from akv.integrations.common.checkpoint import checkpoint_of
from akv.integrations.common.naming import (
    Content,
    Weights,
    digest_of_data,
    fits_prompt,
    fits_weights,
    ticket_for,
)
from akv.integrations.common.options import Options
from akv.integrations.common.orders import (
    Cancel,
    Decline,
    Expect,
    Feed,
    Fetch,
    Finish,
    Open,
    Order,
    Publish,
    Receive,
    Send,
)
from akv.integrations.common.parameters import digest_of_model, digest_of_parameters
from akv.integrations.common.reports import Aggregator, Report
from akv.integrations.common.versions import check_version
from akv.integrations.common.worker import Worker
from akv.protocol.messages import MAX_AUX_BYTES

__all__ = [
    "MAX_AUX_BYTES",
    "Aggregator",
    "Cancel",
    "Content",
    "Decline",
    "Expect",
    "Feed",
    "Fetch",
    "Finish",
    "Open",
    "Options",
    "Order",
    "Publish",
    "Receive",
    "Report",
    "Send",
    "Weights",
    "Worker",
    "check_version",
    "checkpoint_of",
    "digest_of_data",
    "digest_of_model",
    "digest_of_parameters",
    "fits_prompt",
    "fits_weights",
    "host_of",
    "on_loopback",
    "ticket_for",
]
