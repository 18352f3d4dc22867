"""Reading `kv_connector_extra_config`."""

from typing import Any

from akv.integrations import common
from akv.integrations.common.options import Seconds


class Options(common.Options, frozen=True):
    """With `next_turn_timeout`, decode offers a finished request to the next turn's prefill."""

    next_turn_timeout: Seconds | None = None


def options_of(config: Any) -> Options:
    return Options.load(config.kv_transfer_config.kv_connector_extra_config)
