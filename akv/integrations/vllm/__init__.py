"""A KV connector for vLLM, which loads it by this module's path. See docs/vllm.md."""

# ruff: noqa: E402 - under another release of vLLM, the imports would fail with no word of why

from contextlib import suppress

import vllm

from akv.integrations.common import check_version

check_version("vllm", vllm.__version__)

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from akv.integrations.vllm.connector import AkvConnector

__all__ = ["AkvConnector"]

# Under MultiConnector, vLLM's loggers find a connector by its name alone.
with suppress(ValueError):  # the user has registered it
    KVConnectorFactory.register_connector("AkvConnector", __name__, "AkvConnector")
