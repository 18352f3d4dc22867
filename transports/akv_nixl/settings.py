"""What the user has told UCX, in `engine_config` and in the environment."""

import logging
import os
import re

from akv.backends import TransportSpec
from akv_nixl.config_tables import UcxConfigTables
from akv_nixl.devices import listed_in
from akv_nixl.network import device_names

_ALIASES = {  # the words in `TLS` that include each transport
    "posix": {"posix", "mm", "sm", "shm"},
    "sysv": {"sysv", "mm", "sm", "shm"},
    "cma": {"cma", "sm", "shm"},
    "cuda_ipc": {"cuda_ipc", "cuda"},
    "cuda_copy": {"cuda_copy", "cuda"},
}
_WITHIN_HOST = {"self", "knem", "xpmem", "gdr_copy"}.union(*_ALIASES.values())


class UcxSettings:
    """The user's UCX settings. The environment comes first, then `engine_config`, then ucx.conf.

    Raises:
        ValueError: A setting is malformed, or would undo one that akv relies on.
    """

    def __init__(self, spec: TransportSpec) -> None:
        self._loopback, self._on_gpu = spec.loopback, spec.memory == "cuda"
        self._given = _parse(spec.options.get("engine_config", ""))
        self._from_files: dict[str, str] = {}
        self.refuse_unsafe()
        for name, value in self._given.items():
            if (winner := self.get(name, value)) != value:
                message = "UCX_%s=%r in the environment overrides %s=%r in engine_config"
                logging.getLogger("akv").warning(message, name, winner, name, value)
            elif "," in value and name != "NET_DEVICES" and f"UCX_{name}" not in os.environ:
                raise ValueError(
                    f"engine_config gives {name} the list {value!r}, and NIXL would keep only its "
                    f"first item: set UCX_{name} in the environment instead. If those are "
                    "separate settings, write each as NAME=value"
                )

    def get(self, name: str, default: str) -> str:
        return os.environ.get(f"UCX_{name}", (self._from_files | self._given).get(name, default))

    @property
    def own(self) -> dict[str, str]:
        """The settings of `engine_config` that are passed on in NIXL's parameter of that name."""
        return {
            name: value
            for name, value in self._given.items()
            if name != "NET_DEVICES" and f"UCX_{name}" not in os.environ
        }

    @property
    def allow_tcp(self) -> bool:
        setting = self.get("TLS", "all")
        return setting.startswith("^") != bool(_listed(setting) & {"tcp", "all"})

    def allows(self, transport: str) -> bool:
        """Whether `TLS` allows one of UCX's transports within a host."""
        setting = self.get("TLS", "all")
        return setting.startswith("^") != bool(_listed(setting) & (_ALIASES[transport] | {"all"}))

    @property
    def allow_rdma(self) -> bool:
        setting = self.get("TLS", "all")
        if setting.startswith("^"):
            return "ib" not in _listed(setting)
        return not _listed(setting) <= _WITHIN_HOST | {"tcp"}

    def refuse_unsafe(self) -> None:
        if self._loopback and (devices := self.get("NET_DEVICES", "lo")) != "lo":
            raise ValueError(
                f"this runtime listens on loopback, and UCX_NET_DEVICES or engine_config would "
                f"open its memory on {devices!r}: unset that, or listen beyond loopback"
            )
        if set((allowed := self.get("TLS", "all")).split(",")) <= _WITHIN_HOST:
            raise ValueError(
                f"UCX_TLS or engine_config sets TLS to {allowed!r}, which has no network "
                "transport, and NIXL needs one: add tcp. Peers on one host still use shared slots"
            )
        if self._loopback and not self.allow_tcp:
            raise ValueError(
                f"UCX_TLS, engine_config or ucx.conf sets TLS to {allowed!r}, which leaves out "
                "TCP, and a runtime that listens on loopback does not use RDMA: listen beyond "
                "loopback, or add tcp"
            )
        if self._on_gpu and not self.allows("cuda_copy"):
            raise ValueError(
                f"UCX_TLS, engine_config or ucx.conf sets TLS to {allowed!r}, which leaves out "
                "cuda_copy, and UCX needs that for a cache on a GPU: unset it, or allow cuda in "
                "UCX_TLS, as in UCX_TLS=tcp,cuda"
            )
        if devices := self.get("SHM_DEVICES", ""):
            raise ValueError(
                f"UCX_SHM_DEVICES or engine_config sets SHM_DEVICES to {devices!r}, which could "
                "let a late write land in another process: unset it. Peers on one host use "
                "shared slots"
            )
        if (value := self.get("TCP_CONN_NB", "y")).lower() not in ("y", "yes", "1"):
            raise ValueError(
                f"UCX_TCP_CONN_NB or engine_config sets TCP_CONN_NB to {value!r}, which would let "
                "one unreachable peer hold up all others for seconds: unset it"
            )

    def consult(self, tables: UcxConfigTables) -> None:
        """Refuse what UCX would drop, and learn what ucx.conf says."""
        problems = [
            f"engine_config has {f'{name}={value}'!r}, but {problem}"
            for name, value in self._given.items()
            if (problem := tables.problem_with(name, value) or _unknown_word(tables, name, value))
        ]
        if problems:
            raise ValueError("; ".join(problems))
        names = ["TLS", "TCP_PORT_RANGE"] + ["NET_DEVICES"] * (not self._loopback)
        self._from_files = {name: tables.default(name) for name in names}


def _parse(text: str) -> dict[str, str]:
    """Split `engine_config` into settings. An item with no `=` continues the list before it."""
    settings: dict[str, str] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        name, equals, value = map(str.strip, item.partition("="))
        if not equals and settings and re.fullmatch(r"[!-~]+", item):
            settings[next(reversed(settings))] += f",{item}"
            continue
        if not (equals and re.fullmatch(r"\w+", name, re.ASCII) and re.fullmatch("[!-~]*", value)):
            raise ValueError(
                f"engine_config is settings such as TLS=tcp, with commas between them: got {item!r}"
            )
        if name != (plain := name.upper().removeprefix("UCX_")):
            raise ValueError(f"engine_config has {item!r}: write the name as {plain}")
        if name in settings:
            raise ValueError(
                f"engine_config sets {name} twice, to {settings[name]!r} and to {value!r}: keep one"
            )
        settings[name] = value
    return settings


def _listed(transports: str) -> set[str]:
    return {name.lstrip("^\\").removesuffix(":aux") for name in transports.split(",")}


def _unknown_word(tables: UcxConfigTables, name: str, value: str) -> str | None:
    """Describe an unknown transport, address family or device. UCX would ignore it in silence."""
    if name == "TLS" and (unknown := _listed(value) - _WITHIN_HOST - tables.transports()):
        return f"UCX has no transport {min(unknown)!r}"
    if name == "TCP_AF_PRIO" and not set(value.split(",")) <= {"inet", "inet6"}:
        return "UCX expects inet or inet6"
    if name == "NET_DEVICES" and (unknown := set(listed_in(value)) - (known := device_names())):
        return f"this host has no device {min(unknown)!r}, only {', '.join(sorted(known))}"
    return None
