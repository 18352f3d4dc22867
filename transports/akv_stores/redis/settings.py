"""Reading the URL and the options of a Redis store. This needs no redis-py."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from akv.backends import StoreSpec, parse_duration, parse_size
from akv_stores import urls

_OPTIONS = "namespace", "ttl", "max_bytes", "username", "password", "seeds"
_SENTINEL = "master", "sentinel_username", "sentinel_password"
_TLS = "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"
_LONGEST_TTL = 1e9
_HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-f]*:[0-9a-f:.]+(%[\w.-]+)?")


class ServerAddress(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class RedisLogin:
    username: str = ""
    password: str = field(default="", repr=False)
    database: int = 0


@dataclass(frozen=True)
class RedisSettings:
    """A store's URL and options, once they have been checked.

    Attributes:
        seeds: The URL's address, and then any others that can say where the servers are.
        master: The name by which sentinels know the server, if it was given.
        tls: The `ssl_*` options, or `None` without TLS.
        prefix: What every key starts with.
        ttl: In milliseconds.
    """

    seeds: tuple[ServerAddress, ...]
    login: RedisLogin
    master: str | None
    sentinel_login: RedisLogin | None
    tls: Mapping[str, str] | None
    prefix: bytes
    ttl: int | None
    max_bytes: int | None
    timeout: float

    @classmethod
    def of(cls, spec: StoreSpec) -> "RedisSettings":
        url, options = urls.parse(spec, "redis", "rediss", "valkey", "valkeys")
        tls = url.scheme in ("rediss", "valkeys")
        if "@" in url.path + url.query:
            raise ValueError("the store's URL has an '@' after a '/' or a '?': percent-encode them")
        first = _address(url, 6379)
        if not re.fullmatch(r"/?[0-9]{0,9}", url.path):
            raise ValueError("the path in the store's URL must be a database's number, such as /0")
        urls.refuse_unknown(options, _OPTIONS + _SENTINEL + (_TLS if tls else ()))
        sentinel_login = options.get("sentinel_username", ""), options.get("sentinel_password", "")
        return cls(
            seeds=(first, *_seeds(options.get("seeds", ""), first.port)),
            login=RedisLogin(
                options.get("username", unquote(url.username or "")),
                options.get("password", unquote(url.password or "")),
                int(url.path.strip("/") or 0),
            ),
            master=options.get("master") or None,
            sentinel_login=RedisLogin(*sentinel_login) if any(sentinel_login) else None,
            tls={name: options[name] for name in _TLS if name in options} if tls else None,
            prefix=f"{options.get('namespace', 'akv')}:".encode(),
            ttl=_milliseconds(options["ttl"]) if "ttl" in options else None,
            max_bytes=_size(options["max_bytes"]) if "max_bytes" in options else None,
            timeout=spec.timeout,
        )

    def without_passwords(self, text: str) -> str:
        for login in self.login, self.sentinel_login:
            if login and login.password:
                text = text.replace(login.password, "***")
        return text


def _address(url: SplitResult, default_port: int) -> ServerAddress:
    if "," in (place := url.netloc.rpartition("@")[2]):
        raise ValueError(
            "the host in the store's URL must be one name or one IP address: give other sentinels "
            "or cluster nodes as ?seeds=host:port,host:port"
        )
    if not place.startswith("[") and place.count(":") > 1:
        raise ValueError(
            f"the store's URL must have brackets around an IPv6 address: "
            f"{url.scheme}://[address]:port"
        )
    if not url.hostname:
        raise ValueError(f"the store's URL has no host: expected {url.scheme}://host:port")
    try:
        port = default_port if url.port is None else url.port
    except ValueError:
        raise ValueError("the port in the store's URL must be a number below 65536") from None
    if not _HOST.fullmatch(url.hostname):
        raise ValueError("the host in the store's URL must be one name or one IP address")
    return ServerAddress(url.hostname.replace("%25", "%"), port)  # before an IPv6 address's zone


def _seeds(text: str, default_port: int) -> list[ServerAddress]:
    if not re.search(r"[@/?#]", text):
        with suppress(ValueError):
            places = filter(None, map(str.strip, text.split(",")))
            return [_address(urlsplit(f"//{place}"), default_port) for place in places]
    raise ValueError("seeds must be addresses with no login, as in host:port,[IPv6 address]:port")


def _milliseconds(ttl: str) -> int:
    with suppress(ValueError):
        if 0 < (seconds := parse_duration(ttl)) <= _LONGEST_TTL:
            return math.ceil(seconds * 1000)
    raise ValueError(f"ttl must be a duration above 0 and at most 1e9 s, such as 1h, not {ttl!r}")


def _size(text: str) -> int:
    with suppress(ValueError):
        if (size := parse_size(text)) > 0:
            return size
    raise ValueError(f"max_bytes must be a size above 0, such as 64GiB, not {text!r}")
