"""Building obstore's client from a store's options, the `AWS_*` variables and a profile."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError, UnknownConfigurationKeyError
from obstore.store import S3Store

from akv_stores.s3.profiles import AwsProfile

_HTTP_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "http1_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "root_certificate",
    "user_agent",
)
_SECRET = re.compile(r"secret|token$|key_base64|proxy_url", re.IGNORECASE)
_LOGIN = re.compile(r"access_key|skip_signature|web_identity|container_credentials", re.IGNORECASE)
_REGION = re.compile(r"(aws_)?(default_)?region", re.IGNORECASE)
_ENDPOINT = re.compile(
    r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[\w./~%-]*)?", re.ASCII
)


class BucketSettings:
    """One bucket and prefix.

    Attributes:
        profile: The name that the options give.
        region: One that the options or the variables give.
        own_login: The options say how to log in, so no profile applies.
    """

    def __init__(self, bucket: str, prefix: str, options: Mapping[str, str], timeout: float):
        self._bucket, self._prefix, self.timeout = bucket, prefix, timeout
        self._options = dict(options)
        self.profile = self._options.pop("profile", None) or None
        self.own_login = _has_login(self._options)
        if self.profile and self.own_login:
            raise ValueError("the store's options have both a profile and a login: give only one")
        variables = {name: text for name, text in os.environ.items() if name.startswith("AWS_")}
        given = [*variables.items(), *options.items()]
        self._secrets = [text for name, text in given if text and _SECRET.search(name)]
        self._every = {name[4:].lower(): text for name, text in variables.items()} | self._options
        regions = [text for name, text in self._every.items() if _REGION.fullmatch(name)]
        self.region = regions[-1] if regions else None
        self._lent_secrets: list[str] = []  # those of the last two profiles

    def require_login(self, profile: AwsProfile) -> None:
        """obstore's last resort is the instance's metadata service, even if that is disabled."""
        disabled = self._every.get("ec2_metadata_disabled", "").lower() == "true"
        if disabled and not profile.keys and not _has_login(self._every):
            raise OSError(
                "there are no credentials in the store's options, the AWS_* variables or ~/.aws, "
                "and AWS_EC2_METADATA_DISABLED is set"
            )

    def build(self, profile: AwsProfile) -> S3Store:
        """Return a client that never retries. `profile` fills in what nothing else gives."""
        config: Any = {
            name: text for name, text in self._options.items() if name not in _HTTP_OPTIONS
        }
        # Given any HTTP option, obstore no longer reads the variables for the others.
        http: Any = {name: text for name, text in self._every.items() if name in _HTTP_OPTIONS}
        if endpoint := _endpoint(self._options) or _endpoint(self._every) or profile.endpoint:
            if not _ENDPOINT.fullmatch(endpoint):
                raise ValueError(
                    "endpoint must be a URL with no login, such as https://host:port "
                    "or https://[IPv6 address]:port"
                )
            config["aws_endpoint_url_s3"] = endpoint  # or that variable would outrank an option
            if endpoint.startswith("http:"):
                http.setdefault("allow_http", "true")
        if profile.region and not self.region:
            config["region"] = profile.region
        try:
            return S3Store(
                self._bucket,
                prefix=self._prefix or None,
                config=config,
                # This is later than our own deadline, so that ours is the one that is reported.
                client_options=http | {"timeout": timedelta(seconds=self.timeout + 5)},
                retry_config={"max_retries": 0},
                credential_provider=self._provider(*profile.keys) if profile.keys else None,
            )
        except UnknownConfigurationKeyError as error:
            raise ValueError(f"the store has no such option: {self.reason(error)}") from None
        except (BaseError, ValueError, TypeError) as error:
            raise ValueError(
                f"the store's URL or options are wrong: {self.reason(error)}"
            ) from None

    def reason(self, error: BaseException) -> str:
        """Return an error's text on one line and without secrets, which a server may quote."""
        reason = str(error).partition("\n\nDebug source")[0]
        for secret in *self._secrets, *self._lent_secrets:
            reason = reason.replace(secret, "***")
        return " ".join(reason.split())[:500]

    def _provider(self, key: str, secret: str, token: str | None) -> Any:
        """Keys that were given as options would be mixed with a token from the variables."""
        self._lent_secrets = [*self._lent_secrets[-2:], *filter(None, (secret, token))]
        keys = {"access_key_id": key, "secret_access_key": secret, "token": token}
        return lambda: keys | {"expires_at": None}  # new keys get a new client


def _has_login(settings: Mapping[str, str]) -> bool:
    return any(
        _LOGIN.search(name) and text.lower() not in ("", "false") for name, text in settings.items()
    )


def _endpoint(settings: Mapping[str, str]) -> str | None:
    names = "endpoint_url_s3", "endpoint", "endpoint_url", "aws_endpoint", "aws_endpoint_url"
    return next(filter(None, map(settings.get, names)), None)
