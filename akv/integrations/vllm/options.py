"""Reading `kv_connector_extra_config`."""

import sys
from typing import Annotated, Any

import msgspec

import akv

_Seconds = Annotated[float, msgspec.Meta(ge=0.001, le=sys.float_info.max)]
_Version = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Options(msgspec.Struct, frozen=True):
    """The connector's own options, and the runtime's keyword arguments."""

    runtime: dict[str, Any]
    claim_timeout: _Seconds = 60.0
    queue_timeout: _Seconds = 600.0
    load_timeout: _Seconds = 30.0
    adapters: dict[str, _Version] = {}

    @property
    def stores(self) -> Any:
        return self.runtime.get("stores") or ()


def options_of(config: Any) -> Options:
    own = {each.name: each.type for each in msgspec.structs.fields(Options)[1:]}
    given = dict(config.kv_transfer_config.kv_connector_extra_config)
    runtime = akv.load_options(given.pop("config", None), own, **given)
    return Options(runtime, **{name: runtime.pop(name) for name in own if name in runtime})
