"""Reading `kv_connector_extra_config`."""

from typing import Any

from akv.integrations import common
from akv.integrations.common.options import Seconds


class ConnectorOptions(common.Options, frozen=True):
    """The options that only vLLM has.

    Attributes:
        next_turn_timeout: How long decode offers a finished request to the next turn's prefill.
        mamba_checkpoint_backoff: Prefill stops at the last token at which vLLM can keep a recurrent
            state in its prefix cache, so that decode keeps that state too.
    """

    next_turn_timeout: Seconds | None = None
    mamba_checkpoint_backoff: bool = False


def options_of(config: Any) -> ConnectorOptions:
    return ConnectorOptions.load(config.kv_transfer_config.kv_connector_extra_config)
