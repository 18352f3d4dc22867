"""Reading `kv_connector_extra_config`."""

from typing import Annotated, Any

import msgspec

import akv

_Seconds = Annotated[float, msgspec.Meta(gt=0)]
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
    given = dict(config.kv_transfer_config.kv_connector_extra_config)
    own = {name: given.pop(name) for name in Options.__struct_fields__[1:] if name in given}
    runtime = akv.load_options(given.pop("config", None), **given)
    try:
        return msgspec.convert(own | {"runtime": runtime}, Options)
    except msgspec.ValidationError as error:
        raise akv.ConfigError(f"kv_connector_extra_config: {error}") from None
