"""A store in Redis or Valkey: `redis://[[user]:password@]host[:port][/database]`.

The host may be a server, a proxy, any node of a cluster or a sentinel. `valkey://` is the same, and
`rediss://` and `valkeys://` add TLS. The options are:

    namespace           What comes before the colon in every key: `akv` by default.
    ttl                 How long a value stays after it was last written or touched, such as `1h`.
    max_bytes           The memory of all shards together, in place of their own `maxmemory`.
    username, password  In place of those in the URL.
    seeds               Other sentinels or cluster nodes to ask, as `host:port,host:port`.
    master              The name of the server, where the sentinels watch several.
    sentinel_username, sentinel_password
                        The sentinels' login, where it is not that of the server.
    ssl_ca_certs, ssl_certfile, ssl_keyfile
                        Paths, for TLS. The server's certificate and name are always checked.
"""

from akv.backends import Store, StoreSpec
from akv_stores.redis.settings import RedisSettings

__all__ = ["create"]


def create(spec: StoreSpec) -> Store:
    settings = RedisSettings.of(spec)
    try:
        from akv_stores.redis.store import RedisStore
    except ImportError as error:
        raise ImportError(
            f"a {spec.url.partition(':')[0]}:// store needs redis-py: "
            f"pip install 'akv-runtime[redis]' ({error})"
        ) from error
    return RedisStore(settings)
