"""Where a rank listens: where its options say, or else where SGLang's own back ends would."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from sglang.srt.runtime_context import get_parallel, get_serving
from sglang.srt.utils.network import get_local_ip_auto

import akv
from akv.integrations.common import Options, host_of, on_loopback

_WILDCARDS = "0.0.0.0", "::"
BETWEEN_HOSTS = (
    "set AKV_KEY to a file from `akv keygen` (or AKV_INSECURE=true on a network that you trust), "
    "and AKV_PEERS to the other servers' addresses, such as 10.0.0.0/24"
)


def load_options(given: Mapping[str, Any]) -> Options:
    """Read `given`, `AKV_*` and `AKV_CONFIG`. A server leaves loopback only if they allow that.

    Raises:
        ConfigError: The options are wrong, or do not let a server on several hosts work.
    """
    options = Options.load(given)
    runtime = dict(options.runtime)
    if "listen" not in runtime:
        allowed = "key" in runtime or runtime.get("insecure")
        runtime["listen"] = f"tcp://{_own_host() if allowed else '127.0.0.1'}:0"
    host, local = host_of(runtime["listen"]), on_loopback(runtime["listen"])
    if host in _WILDCARDS and "advertise" not in runtime:
        runtime["advertise"] = _own_host()
    if local and get_parallel().nnodes > 1:
        raise akv.ConfigError(f"akv is on loopback, and --nnodes needs more: {BETWEEN_HOSTS}")
    if not local and "peers" not in runtime:
        raise akv.ConfigError(f"akv is to listen on {host}, and has no peers: {BETWEEN_HOSTS}")
    return msgspec.structs.replace(options, runtime=runtime)


@cache
def namespace() -> str:
    """Name this process's network namespace. Loopback reaches only those with the same name."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/net').stat().st_ino}"


def _own_host() -> str:
    host: str = get_serving().host
    named = os.environ.get("SGLANG_HOST_IP") or os.environ.get("HOST_IP")
    if named or host in _WILDCARDS or get_parallel().nnodes > 1:
        host = get_local_ip_auto()
    return host
