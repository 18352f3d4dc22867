"""Reading `kv_connector_extra_config`."""

from typing import Annotated, Any

import msgspec

from akv.options import merge_options
from akv.settings import Seconds

_Timeout = Annotated[Seconds, msgspec.Meta(ge=0.001)]
_Version = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Options(msgspec.Struct, frozen=True):
    """The connector's own options, and the runtime's keyword arguments."""

    runtime: dict[str, Any]
    claim_timeout: _Timeout = 60.0
    queue_timeout: _Timeout = 600.0
    load_timeout: _Timeout = 30.0
    adapters: dict[str, _Version] = {}

    @property
    def stores(self) -> Any:
        return self.runtime.get("stores") or ()


def options_of(config: Any) -> Options:
    own = {each.name: each.type for each in msgspec.structs.fields(Options)[1:]}
    given = config.kv_transfer_config.kv_connector_extra_config
    runtime = merge_options(given, "{!r} in kv_connector_extra_config", **own)
    return Options(runtime, **{name: runtime.pop(name) for name in own if name in runtime})
