"""What the parts of the connector's scheduler side share."""

from dataclasses import dataclass, field
from typing import Any

from akv.integrations.common import Order
from akv.integrations.vllm.options import Options
from akv.integrations.vllm.pins import Pins
from akv.integrations.vllm.ranks import RankTracker
from akv.integrations.vllm.requests import Record


@dataclass
class Context:
    """`before` and `after` collect the next step's orders, on either side of its forward pass."""

    config: Any  # VllmConfig
    manager: Any  # KVCacheManager
    options: Options
    ranks: RankTracker
    pins: Pins
    before: list[Order] = field(default_factory=list)
    after: list[Order] = field(default_factory=list)

    @property
    def caches(self) -> Any:
        return self.manager.kv_cache_config

    def is_current(self, record: Record) -> bool:
        """Whether all of a request's KV is from the weights that the ranks hold now."""
        return record.epoch == self.ranks.epoch

    def may_share(self, record: Record) -> bool:
        """Whether a request's KV may be sent or published."""
        return record.content is not None and self.is_current(record)
