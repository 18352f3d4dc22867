"""A store in a directory, which the processes of one user can share: `file:///path`.

Its one option, `max_bytes`, is a size such as `64MiB`, `128Mi` or `2TB`. The default is 10 GiB.
"""

from contextlib import suppress
from urllib.parse import unquote

from akv.backends import Store, StoreSpec, parse_size
from akv_stores import urls
from akv_stores.directory.quota import BLOCK
from akv_stores.directory.store import DirectoryStore

__all__ = ["create"]


def create(spec: StoreSpec) -> Store:
    url, options = urls.parse(spec, "file")
    if url.netloc not in ("", "localhost") or not url.path.startswith("/"):
        raise ValueError(
            "a directory's URL needs three slashes and an absolute path, as in file:///path: "
            "give a relative path with no file://"
        )
    if "\0" in (path := unquote(url.path, errors="surrogateescape")):
        raise ValueError("a directory's path cannot contain a null character")
    urls.refuse_unknown(options, ["max_bytes"])
    return DirectoryStore(path, _size(options.get("max_bytes", "10GiB")), spec.timeout)


def _size(text: str) -> int:
    with suppress(ValueError):
        if (size := parse_size(text)) >= BLOCK:
            return size
    raise ValueError(f"max_bytes must be a size of 4KiB or more, such as 64MiB, not {text!r}")
