"""CURVE keys: the secret key file, public keys as text, and whom a runtime accepts."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import zmq
from zmq.utils import z85

from akv.errors import ConfigError
from akv.registry import Registry
from akv.ticket import Endpoint

# Hexadecimal survives shells and settings files, and a prefix keeps the two kinds apart.
_SECRET = re.compile(r"akv-secret-([0-9a-f]{64})")
_PUBLIC = re.compile(r"akv-public-([0-9a-f]{64})")
_LONGEST_FILE = 4096


def generate(path: str | os.PathLike[str]) -> None:
    """Write a new secret key that only its owner can read. An existing file is an error."""
    _, secret = zmq.curve_keypair()
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"akv-secret-{z85.decode(secret).hex()}\n")


class Keys:
    """A runtime's own pair, and the public keys of its registry. All are 32 bytes.

    Raises:
        ConfigError: The file or a public key is unusable. The message never quotes either.
    """

    def __init__(
        self, path: str | os.PathLike[str], registry: Registry, operators: Iterable[str] = ()
    ) -> None:
        self.secret = _read_secret(path)
        self.public: bytes = z85.decode(zmq.curve_public(z85.encode(self.secret)))
        self.accepted = frozenset(map(self._parse, registry.keys))
        self.operators = frozenset(parse_public(key, "operators=") for key in operators)
        self._registry = registry

    @property
    def public_text(self) -> str:
        return f"akv-public-{self.public.hex()}"

    def of(self, address: str) -> bytes:
        """Return the key with which a trusted address must answer."""
        return self._parse(self._registry.key_of(Endpoint.parse(address)))

    def _parse(self, text: str | None) -> bytes:
        return self.public if text is None else parse_public(text, "peers=")


def parse_public(text: str, place: str) -> bytes:
    if (match := _PUBLIC.fullmatch(str(text).strip())) is None:
        raise ConfigError(f"a key in {place} is not a public key: see `akv keygen --public`")
    return bytes.fromhex(match[1])


def _read_secret(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | os.PathLike) or _SECRET.search(str(path)):
        raise ConfigError("key must be the path of a file that `akv keygen` wrote")
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_FILE).strip()
    except UnicodeError:
        raise ConfigError(f"the key file {str(path)!r} is not UTF-8 text") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the key file: {error}") from None
    if (match := _SECRET.fullmatch(text)) is None:
        found = "a public key" if _PUBLIC.fullmatch(text) else "something else"
        raise ConfigError(f"{str(path)!r} should hold one key from `akv keygen`, and has {found}")
    return bytes.fromhex(match[1])
