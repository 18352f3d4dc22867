"""`akv keygen`: making a secret key, and showing its public half."""

from akv.cli.terminal import print_json, progress
from akv.errors import ConfigError
from akv.registry import Registry
from akv.runtime.keys import Keys, generate


def run(path: str, *, public_only: bool, as_json: bool) -> int:
    try:
        if not public_only:
            generate(path)
    except FileExistsError:
        raise ConfigError(
            f"{path!r} exists, and is left alone: --public shows its public key"
        ) from None
    except OSError as error:
        raise ConfigError(str(error)) from None
    public = Keys(path, Registry()).public_text
    if not public_only:
        progress(f"Wrote the secret key to {path!r}. Its public key:")
    if as_json:
        print_json({"file": path, "public_key": public})
    else:
        print(public)
    return 0
