"""Which releases of the engines the adapters are tested with. It imports no engine."""

import re

import akv

SUPPORTED = {"vllm": ("0.35", "0.36"), "sglang": ("1.0",)}
"""The first two numbers of each release, by the name of the engine's package."""


def check_version(engine: str, version: str) -> None:
    """Refuse a release that may free pages on other terms than those that its adapter knows.

    Raises:
        ConfigError: With the release that is installed, and those that are supported.
    """
    release = re.match(r"\d+\.\d+", version)
    if release is None or release[0] not in SUPPORTED[engine]:
        known = " and ".join(SUPPORTED[engine])
        raise akv.ConfigError(
            f"akv supports {engine} {known}, and this is {engine} {version}: "
            "install a supported release, or a later akv"
        )
