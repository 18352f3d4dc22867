"""Identifying a checkpoint. A local one is hashed, since its path says nothing of its content."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from xxhash import xxh3_128

import akv

_WEIGHTS = re.compile(r"\.(safetensors|bin|pth?|gguf|tensors)$")
# These files decide how the weights are read and applied, and are not in a model's config.
_BESIDE = re.compile(r"\.py$|(\.index|quant[^/]*|processor_config)\.json$")
# No engine loads hidden files, a trainer's state, or the copy in a publisher's own format.
_UNUSED = re.compile(
    r"(^|/)\.|^(original|checkpoint-\d+|global_step\d+)/"
    r"|^(optimizer|scheduler|scaler|training_args|rng_state(_\d+)?)\.\w+$"
)
_THREADS, _SEGMENT_BYTES, _READ_BYTES = 8, 32 << 20, 1 << 20
_PATIENCE = 120.0  # seconds for another process to hash one file, after which it may be frozen


class _Stamp(NamedTuple):
    """The facts that show that a file is unchanged. No program can set its change time back."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @property
    def has_whole_seconds(self) -> bool:
        return self.changed_ns % 10**9 == 0


def checkpoint_of(
    model: str, revision: str | None, cache: Path, weights: str | None = None
) -> tuple[str, str]:
    """Return the `model` and `revision` of a `Scope`.

    Args:
        model: A name on a hub, a URL or a local path.
        revision: The commit that the engine has resolved, or the version that the user has given.
        cache: A folder in which to remember the digests of local files, if it can be written.
        weights: Where the weights are, if a loader takes only the configuration from `model`.

    Raises:
        ConfigError: The checkpoint is remote and has no revision, or its files cannot be read.
    """
    name, version = model, revision or ""
    if Path(model).exists():
        name, version = "a local checkpoint", digest_of(Path(model), cache) + version
    if weights and Path(weights).exists():
        version += digest_of(Path(weights), cache)
    elif weights:
        name = weights
    if not version:
        raise akv.ConfigError(
            f"the version of {weights or model} is not known: give the engine --revision"
        )
    return name, version


def digest_of(checkpoint: Path, cache: Path) -> str:
    """Hash a file, or the model in a folder. The result is empty if the folder has no weights.

    Args:
        cache: A folder in which to remember each file's digest, if it can be written.
    """
    try:
        digests = [(name, _remembered(file, cache)) for name, file in _files_of(checkpoint)]
    except OSError as error:
        raise akv.ConfigError(f"cannot hash the checkpoint {str(checkpoint)!r}: {error}") from None
    return xxh3_128(ascii(digests).encode()).hexdigest() if digests else ""


def _files_of(checkpoint: Path) -> list[tuple[str, Path]]:
    if not checkpoint.is_dir():
        return [("", checkpoint)]
    found = [*checkpoint.glob("*"), *checkpoint.glob("*/*")]  # an encoder may have its own folder
    names = sorted(str(file.relative_to(checkpoint)) for file in found)
    names = [name for name in names if not _UNUSED.search(name) and (checkpoint / name).is_file()]
    weights = list(filter(_WEIGHTS.search, names))
    beside = list(filter(_BESIDE.search, names)) if weights else []
    return [(name, checkpoint / name) for name in weights + beside]


def _remembered(file: Path, cache: Path) -> str:
    """Return a file's digest. When ranks start together, one hashes the file for all of them."""
    stamp = _stamp_of(file)
    # Two images that were built alike, as with SquashFS, can give different weights one stamp.
    if stamp.has_whole_seconds and os.statvfs(file).f_flag & os.ST_RDONLY:
        return _hashed(file, stamp)
    record = cache / xxh3_128(ascii([str(file.resolve()), stamp]).encode()).hexdigest()
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # the lock only saves work
            cache.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(record.with_suffix(".lock"), timeout=_PATIENCE))
        with suppress(OSError):
            if re.fullmatch(rb"[0-9a-f]{32}", known := record.read_bytes()):
                return known.decode()
        digest = _hashed(file, stamp)
        with suppress(OSError):
            record.write_text(digest)
        return digest


def _stamp_of(file: Path) -> _Stamp:
    status = file.stat()
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _hashed(file: Path, stamp: _Stamp) -> str:
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick = 2.0 if stamp.has_whole_seconds else 0.02
    time.sleep(min(tick, max(0.0, stamp.changed_ns / 1e9 + tick - time.time())))
    with ThreadPoolExecutor(_THREADS, "akv-checkpoint") as pool:
        segments = pool.map(partial(_segment, file), range(0, stamp.size, _SEGMENT_BYTES))
        digest = xxh3_128(b"".join(segments)).hexdigest()
    if _stamp_of(file) != stamp:
        raise akv.ConfigError(
            f"{str(file)!r} changed while it was read: start again when it is whole"
        )
    return digest


def _segment(file: Path, start: int) -> bytes:
    digest = xxh3_128()
    with file.open("rb") as reader:  # a file object for each thread, so that each gets read-ahead
        reader.seek(start)
        for _ in range(_SEGMENT_BYTES // _READ_BYTES):
            digest.update(reader.read(_READ_BYTES))
    return digest.digest()
