"""CURVE keys: their files, and whom a runtime accepts.

A key file has a key on each line, and `#` starts a comment. A runtime uses the first secret key of
its own file, and accepts them all from peers that share it, so that a fleet can change its key.
"""

import copy
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from akv.errors import ConfigError
from akv.ticket import Endpoint
from akv.trust import PublicKeys, TrustedPeers

# Hexadecimal survives shells and settings files, and a prefix keeps the two kinds apart.
_KEY = re.compile(r"akv-(?P<kind>secret|public)-(?P<digits>[0-9a-f]{64})")
_SECRET_TEXT = re.compile(r"akv-secret-[0-9a-f]{8}")
_KEY_DIGITS = re.compile(r"[0-9A-Fa-f]{32}")
_LONGEST_FILE = 1 << 16


class Key(NamedTuple):
    """Each half is 32 bytes. A peer's key has no secret half."""

    public: bytes
    secret: bytes = b""

    @classmethod
    def new(cls) -> "Key":
        return cls(*map(z85.decode, zmq.curve_keypair()))

    @classmethod
    def parse(cls, text: str) -> "Key | None":
        if (match := _KEY.fullmatch(text)) is None:
            return None
        given = bytes.fromhex(match["digits"])
        if match["kind"] == "public":
            return cls(given)
        return cls(z85.decode(zmq.curve_public(z85.encode(given))), given)

    def __repr__(self) -> str:
        return f"akv-public-{self.public.hex()}"


def generate(path: str | os.PathLike[str]) -> None:
    """Write a new secret key that only its owner can read. An existing file is an error."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(_text_of([Key.new()]))


def rewrite(path: str | os.PathLike[str], keys: Sequence[Key], comment: str = "") -> None:
    """Replace a file of secret keys in one step. It keeps its owner and its permissions."""
    target = Path(path).resolve()
    status = target.stat()
    with tempfile.TemporaryDirectory(dir=target.parent) as private:
        with (draft := Path(private, "key")).open("w") as file:
            file.write(_text_of(keys) + comment)
            file.flush()
            os.fsync(file.fileno())
        os.chown(draft, status.st_uid, status.st_gid)
        draft.chmod(status.st_mode)
        draft.replace(target)


def _text_of(keys: Sequence[Key]) -> str:
    return "".join(f"akv-secret-{key.secret.hex()}\n" for key in keys)


class Keys:
    """What a runtime's key files held at one moment.

    Attributes:
        own: The keys of its own file. It listens with the first.
        accepted: The public keys of its peers.
        operators: The public keys of its operators.

    Raises:
        ConfigError: A file or a public key is unusable. The message never quotes a key.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        trusted: TrustedPeers,
        operators: PublicKeys = (),
        place: str = "peers=",
    ) -> None:
        if not isinstance(path, str | os.PathLike) or _SECRET_TEXT.search(str(path)):
            raise ConfigError("key must be the path of a file that `akv keygen` wrote")
        self._trusted, self._path = trusted, Path(path).absolute()
        self._files = {self._path: _read(self._path, secret=True)}
        self._operators = self._open(operators, "operators=")
        self._peers = [
            [self._path] if given is None else self._open(given, place) for given in trusted.keys
        ]
        self._regular = list(filter(Path.is_file, self._files))  # a pipe can be read only once
        self.use(self._files)

    def of(self, endpoint: Endpoint) -> list[bytes]:
        """Return the public keys with which a trusted address may answer."""
        return self._public(self._peers[self._trusted.entry_of(endpoint)])

    def reread(self) -> tuple["Keys", set[str]]:
        """Read the files again. Return the keys, which are `self` if unchanged, and any problems.

        A file that has become unusable keeps the keys that it had.
        """
        files, problems = dict(self._files), set()
        for path in self._regular:
            try:
                files[path] = _read(path, secret=path == self._path)
            except ConfigError as error:
                problems.add(str(error))
        if files == self._files:
            return self, problems
        keys = copy.copy(self)
        keys.use(files)
        return keys, problems

    def _open(self, given: PublicKeys, place: str) -> list[Key | Path]:
        """Each of `given` is a public key, or the path of a file of keys."""
        sources: list[Key | Path] = []
        for text in map(str, given if isinstance(given, list | tuple) else [given]):
            if (key := Key.parse(text.strip())) and not key.secret:
                sources.append(key)
                continue
            sources.append(path := Path(text).absolute())
            try:
                self._files[path] = self._files.get(path) or _read(path, secret=False)
            except ConfigError as error:
                why = "see `akv keygen --public`" if _KEY_DIGITS.search(text) else error
                raise ConfigError(
                    f"a key in {place} is not a public key, nor a file of them: {why}"
                ) from None
        return sources

    def use(self, files: dict[Path, list[Key]]) -> None:
        """Take the keys from these contents of the files."""
        self._files, self.own = files, files[self._path]
        self.accepted = frozenset(key for entry in self._peers for key in self._public(entry))
        self.operators = frozenset(self._public(self._operators))

    def _public(self, sources: Iterable[Key | Path]) -> list[bytes]:
        groups = (self._files[each] if isinstance(each, Path) else [each] for each in sources)
        return [key.public for group in groups for key in group]


def _read(path: Path, *, secret: bool) -> list[Key]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_FILE + 1)
    except UnicodeError:
        raise ConfigError(f"the key file {str(path)!r} is not UTF-8 text") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the key file: {error}") from None
    if len(text) > _LONGEST_FILE:
        raise ConfigError(f"the key file {str(path)!r} is over {_LONGEST_FILE} characters long")
    words = re.sub("#.*", "", text).split()
    keys = [key for word in words if (key := Key.parse(word))]
    if not keys or len(keys) < len(words):
        found = "something else"
    elif secret and not all(key.secret for key in keys):
        found = "a public key"
    else:
        return keys
    raise ConfigError(f"{str(path)!r} should hold keys from `akv keygen`, and has {found}")
