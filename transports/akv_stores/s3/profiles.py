"""Reading a profile in `~/.aws` with botocore, which may run a program or call STS for it."""

import os
from dataclasses import dataclass, field
from typing import Any

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_FROM_FILES = "shared-credentials-file", "config-file"
_LEFT_TO_OBSTORE = "container-role", "iam-role"  # it has options of its own for these
_MARGIN = 30  # seconds before their end at which credentials are no longer used


@dataclass(frozen=True)
class AwsProfile:
    """What a profile says. Without `keys`, the credentials come from variables or from the host.

    Attributes:
        keys: The access key's id, the secret key and the session token.
    """

    region: str | None = None
    endpoint: str | None = None
    keys: tuple[str, str, str | None] | None = field(default=None, repr=False)


class ProfileReader:
    """Reads the profile `name`, or else the one that the AWS command line would use.

    `region` is where a role is assumed if the profile has none.
    """

    def __init__(self, name: str | None, region: str | None, timeout: float) -> None:
        self._name, self._region, self._timeout = name, region, timeout
        self._session: Any = None
        self._credentials: Any = None

    def expires_soon(self) -> bool:
        """Whether the keys of the last `read` are about to expire. This does not block."""
        needed = getattr(self._credentials, "refresh_needed", None)
        return needed is not None and bool(needed(_MARGIN))

    def read(self) -> AwsProfile:
        """Return the profile, with temporary credentials renewed if they are near their end.

        Raises:
            ValueError: The profile is missing or malformed.
            OSError: Its credentials cannot be had at the moment.
        """
        try:
            return self._read_if_any()
        except ValueError:
            if self._name or not os.environ.get("AWS_ACCESS_KEY_ID"):
                raise
            return AwsProfile()  # the variables have a login, so no profile is needed

    def _read_if_any(self) -> AwsProfile:
        named = self._name or os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE")
        paths = (os.path.expanduser(os.environ.get(name, path)) for name, path in _FILES.items())
        if not named and not any(map(os.path.isfile, paths)):
            return AwsProfile()
        try:
            from botocore import exceptions
        except ImportError as error:
            raise ValueError(
                f"a profile in ~/.aws needs botocore: pip install 'akv-runtime[s3]' ({error})"
            ) from error
        try:
            return self._read()
        except (
            exceptions.ProfileNotFound,
            exceptions.ConfigParseError,
            exceptions.InvalidConfigError,
            exceptions.PartialCredentialsError,
        ) as error:
            raise ValueError(f"cannot use the profile in ~/.aws: {error}") from None
        except Exception as error:
            raise OSError(f"cannot get the credentials of the profile in ~/.aws: {error}") from None

    def _read(self) -> AwsProfile:
        from botocore.exceptions import InvalidConfigError

        session, self._session = self._session or self._new_session(), None
        profile = session.get_scoped_config()
        if "mfa_serial" in profile:  # botocore would ask for a code on the terminal
            raise InvalidConfigError(error_msg="it has mfa_serial, and a worker can type no code")
        credentials, keys = session.get_credentials(), None
        if credentials is not None and credentials.method != "env":
            frozen = credentials.get_frozen_credentials()
            keys = frozen.access_key, frozen.secret_key, frozen.token
            if credentials.method not in _FROM_FILES:  # those are read again, as they may rotate
                self._session = session
        self._credentials = credentials if keys else None
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        endpoint = services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")
        ignored = session.get_config_variable("ignore_configured_endpoint_urls")
        return AwsProfile(profile.get("region"), None if ignored else endpoint, keys)

    def _new_session(self) -> Any:
        from botocore.config import Config
        from botocore.session import Session

        session, timeout = Session(profile=self._name), self._timeout
        session.set_default_client_config(
            Config(connect_timeout=timeout, read_timeout=timeout, retries={"max_attempts": 1})
        )
        if not session.get_config_variable("region"):  # STS needs one
            session.set_config_variable("region", self._region or "us-east-1")
        for method in _LEFT_TO_OBSTORE:
            session.get_component("credential_provider").remove(method)
        return session
