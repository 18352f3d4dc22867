"""`akv keygen`: making a secret key, and showing its public half."""

import json
import sys

from akv.errors import ConfigError
from akv.registry import Registry
from akv.runtime.keys import Keys, generate


def run(path: str, *, public_only: bool, as_json: bool) -> int:
    try:
        if not public_only:
            generate(path)
        public = Keys(path, Registry()).public_text
    except FileExistsError:
        return _fail(f"{path!r} exists, and is left alone: --public shows its public key")
    except (OSError, ConfigError) as error:
        return _fail(str(error))
    if not public_only:
        print(f"Wrote the secret key to {path!r}. Its public key:", file=sys.stderr)
    print(json.dumps({"file": path, "public_key": public}) if as_json else public)
    return 0


def _fail(message: str) -> int:
    print(f"akv keygen: {message}", file=sys.stderr)
    return 2
