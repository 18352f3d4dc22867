"""What the parts of the connector's scheduler side share."""

from dataclasses import dataclass, field
from typing import Any

from akv.integrations.common import Order
from akv.integrations.vllm.events import Events
from akv.integrations.vllm.options import ConnectorOptions
from akv.integrations.vllm.pins import Pins
from akv.integrations.vllm.ranks import RankTracker
from akv.integrations.vllm.requests import RequestRecord
from akv.integrations.vllm.scope import drafter_of


@dataclass
class SchedulerContext:
    """The state that the scheduler's parts share.

    `before` and `after` collect the orders that start before and after the next forward pass.
    """

    config: Any  # VllmConfig
    manager: Any  # KVCacheManager
    options: ConnectorOptions
    ranks: RankTracker
    pins: Pins
    events: Events | None
    before: list[Order] = field(default_factory=list)
    after: list[Order] = field(default_factory=list)
    drafter: str = ""  # a digest of this engine's drafter, if that is a model of its own

    def __post_init__(self) -> None:
        speculation = self.config.speculative_config
        if speculation and speculation.draft_model_config is not speculation.target_model_config:
            self.drafter = drafter_of(self.config)

    @property
    def caches(self) -> Any:
        return self.manager.kv_cache_config

    def is_current(self, record: RequestRecord) -> bool:
        """Whether all of a request's KV is from the weights that the ranks hold now."""
        return record.epoch == self.ranks.epoch

    def may_share(self, record: RequestRecord) -> bool:
        """Whether a request's KV may be sent or published."""
        return record.content is not None and self.is_current(record) and not record.loading
