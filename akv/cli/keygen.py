"""`akv keygen`: making a secret key, changing it in three steps, and showing its public half."""

from pathlib import Path
from typing import Literal

from akv.cli.terminal import print_json, progress
from akv.errors import ConfigError
from akv.runtime.control.keys import Key, Keys, generate, rewrite
from akv.trust import TrustedPeers

Step = Literal["create", "public", "add", "promote", "retire"]

_PROMOTED = "# The first key is the new one."
_DONE = {
    "create": "Wrote the secret key to {path!r}. Its public key:",
    "add": "Added a key to {path!r}. Once every worker has the file, --promote it. Public keys:",
    "promote": "The new key is now first in {path!r}. Once every worker has the file, --retire the "
    "old one. Public keys:",
    "retire": "Kept only the first key of {path!r}. Its public key:",
}


def run(path: str, step: Step, *, as_json: bool) -> int:
    try:
        if step == "create":
            generate(path)
        keys = Keys(path, TrustedPeers()).own
        if step == "promote":
            if _PROMOTED.encode() not in Path(path).read_bytes():  # a repeated step changes nothing
                rewrite(path, keys := _after(step, keys, path), f"{_PROMOTED}\n")
        elif step in ("add", "retire"):
            rewrite(path, keys := _after(step, keys, path))
    except FileExistsError:
        raise ConfigError(
            f"{path!r} exists, and is left alone: --public shows its public key, and --add starts "
            "to change it"
        ) from None
    except OSError as error:
        raise ConfigError(str(error)) from None
    if step in _DONE:
        progress(_DONE[step].format(path=path))
    public = list(map(repr, keys))
    if as_json:
        print_json({"file": path, "public_key": public[0], "public_keys": public})
    else:
        print(*public, sep="\n")
    return 0


def _after(step: Step, keys: list[Key], path: str) -> list[Key]:
    if step == "add":
        if len(keys) > 1:
            raise ConfigError(f"{path!r} has a second key already: --promote or --retire is next")
        return [*keys, Key.new()]
    if len(keys) == 1:
        raise ConfigError(f"{path!r} has only one key: --add comes before --{step}")
    return [keys[-1], *keys[:-1]] if step == "promote" else keys[:1]
