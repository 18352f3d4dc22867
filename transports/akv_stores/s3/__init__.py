"""A store in an S3 bucket: `s3://bucket/prefix`. It never evicts: give the bucket a lifecycle rule.

Its options are `profile`, which names one in `~/.aws`, and the keys of obstore's `S3Config` and
`ClientConfig`, such as `endpoint`, `region`, `access_key_id` and `secret_access_key`. They override
the `AWS_*` variables, which override the profile.
"""

import re
from urllib.parse import unquote

from akv.backends import Store, StoreSpec
from akv_stores import urls

__all__ = ["create"]


def create(spec: StoreSpec) -> Store:
    url, options = urls.parse(spec, "s3")
    if not re.fullmatch(r"[A-Za-z0-9._-]+", url.netloc):
        raise ValueError(
            "the store's URL must be s3://bucket/prefix, with any login or endpoint in options"
        )
    try:
        from akv_stores.s3.bucket import BucketSettings
        from akv_stores.s3.client import S3Client
        from akv_stores.s3.store import S3Store
    except ImportError as error:
        raise ImportError(
            f"an s3:// store needs obstore: pip install 'akv-runtime[s3]' ({error})"
        ) from error
    settings = BucketSettings(url.netloc, unquote(url.path.strip("/")), options, spec.timeout)
    return S3Store(S3Client(settings))
