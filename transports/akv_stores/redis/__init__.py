"""A store in one Redis or Valkey server: `redis://[[user]:password@]host[:port][/database]`.

`valkey://` is the same, and `rediss://` and `valkeys://` add TLS. The options are:

    namespace           What comes before the colon in every key: `akv` by default.
    ttl                 How long a value stays after it was last written or touched, such as `1h`.
    username, password  In place of those in the URL.
    ssl_ca_certs, ssl_certfile, ssl_keyfile
                        Paths, for TLS. The server's certificate and name are always checked.
"""

import math
import re
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, unquote

from akv.backends import Store, StoreSpec, parse_duration
from akv_stores import urls

__all__ = ["create"]

_LOGIN = "username", "password"
_TLS = "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"
_LONGEST_TTL = 1e9
_HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-f]*:[0-9a-f:.]+(%[\w.-]+)?")


def create(spec: StoreSpec) -> Store:
    url, options = urls.parse(spec, "redis", "rediss", "valkey", "valkeys")
    tls = url.scheme in ("rediss", "valkeys")
    server = _server(url)
    passed_on = _LOGIN + (_TLS if tls else ())
    urls.refuse_unknown(options, ["namespace", "ttl", *passed_on])
    server |= {name: options[name] for name in passed_on if name in options}
    ttl = _milliseconds(options["ttl"]) if "ttl" in options else None
    try:
        from akv_stores.redis.pool import ConnectionPool
        from akv_stores.redis.store import RedisStore
    except ImportError as error:
        raise ImportError(
            f"a {url.scheme}:// store needs redis-py: pip install 'akv-runtime[redis]' ({error})"
        ) from error
    return RedisStore(
        ConnectionPool(server, tls, spec.timeout), options.get("namespace", "akv"), ttl
    )


def _server(url: SplitResult) -> dict[str, Any]:
    if "@" in url.path + url.query:
        raise ValueError("the store's URL has an '@' after a '/' or a '?': percent-encode them")
    if not (place := url.netloc.rpartition("@")[2]).startswith("[") and place.count(":") > 1:
        raise ValueError(
            f"the store's URL must have one host, and brackets around an IPv6 address: "
            f"{url.scheme}://[address]:port"
        )
    if not url.hostname:
        raise ValueError(f"the store's URL has no host: expected {url.scheme}://host:port")
    try:
        port = 6379 if url.port is None else url.port
    except ValueError:
        raise ValueError("the port in the store's URL must be a number below 65536") from None
    if not _HOST.fullmatch(url.hostname):
        raise ValueError("the host in the store's URL must be one name or one IP address")
    if not re.fullmatch(r"/?[0-9]{0,9}", url.path):
        raise ValueError("the path in the store's URL must be a database's number, such as /0")
    login = {name: unquote(text) for name in _LOGIN if (text := getattr(url, name))}
    host = url.hostname.replace("%25", "%")  # which comes before the zone of an IPv6 address
    return {"host": host, "port": port, "db": int(url.path.strip("/") or 0)} | login


def _milliseconds(ttl: str) -> int:
    with suppress(ValueError):
        if 0 < (seconds := parse_duration(ttl)) <= _LONGEST_TTL:
            return math.ceil(seconds * 1000)
    raise ValueError(f"ttl must be a duration above 0 and at most 1e9 s, such as 1h, not {ttl!r}")
