"""A KV connector for vLLM, which loads it by this module's path. See docs/vllm.md."""

from akv.integrations.vllm.connector import AkvConnector

__all__ = ["AkvConnector"]
