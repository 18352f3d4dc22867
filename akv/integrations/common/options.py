"""The options that every adapter takes, beside those of its runtimes."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec

import akv

Seconds = Annotated[float, msgspec.Meta(ge=0.001, le=sys.float_info.max)]
_Version = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_TRUST = "key", "peers", "insecure"


class Options(msgspec.Struct, frozen=True):
    """The options of an adapter, which may add more as the fields of a subclass.

    Attributes:
        runtime: The keyword arguments of `Runtime`.
        claim_timeout: How long an offer waits while no receiver has asked for it.
        queue_timeout: How long an `Expect` may keep an offer open.
        load_timeout: How long a receive or a fetch may take.
        adapters: An exact version for each LoRA adapter's name.
    """

    runtime: dict[str, Any]
    claim_timeout: Seconds = 60.0
    queue_timeout: Seconds = 600.0
    load_timeout: Seconds = 30.0
    adapters: dict[str, _Version] = {}

    @classmethod
    def load(cls, given: Mapping[str, Any]) -> Self:
        """Read what the engine was given, and the variables and file that `load_options` reads.

        Raises:
            ConfigError: With every problem, and where each comes from.
        """
        own = {each.name: each.type for each in msgspec.structs.fields(cls)[1:]}
        arguments = dict(given)
        runtime = akv.load_options(arguments.pop("config", None), own, **arguments)
        return cls(runtime, **{name: runtime.pop(name) for name in own if name in runtime})

    @property
    def stores(self) -> Any:
        return self.runtime.get("stores") or ()

    def has_store(self, scheme: str) -> bool:
        """Whether any of `stores` has this scheme, such as "memory" or "peer"."""
        urls = (each.url if isinstance(each, akv.StoreSettings) else each for each in self.stores)
        return any(str(url).lower().startswith(f"{scheme}://") for url in urls)

    def lookup(self, catalog: bytes) -> akv.PrefixLookup:
        """Make the lookup of a scheduler whose ranks have these options, and this `catalog`."""
        trust = {name: self.runtime[name] for name in _TRUST if name in self.runtime}
        return akv.PrefixLookup(catalog, self.stores, **trust)

    def for_rank(self, index: int) -> dict[str, Any]:
        """Return `runtime`, with `index` added to each port that is fixed."""
        arguments = dict(self.runtime)
        host, _, port = arguments.get("listen", "").rpartition(":")
        if port.isdecimal() and int(port):
            arguments["listen"] = f"{host}:{int(port) + index}"
        transport = arguments.get("transport_options", {})
        if (port := transport.get("port", "")).isdecimal() and int(port):
            arguments["transport_options"] = {**transport, "port": str(int(port) + index)}
        return arguments
