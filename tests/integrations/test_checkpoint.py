"""Knowing a local checkpoint by its content."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from filelock import FileLock

import akv
from akv.integrations.common import checkpoint
from akv.integrations.common.checkpoint import digest_of

SEGMENT, SIZE = 4096, 10_000


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SEGMENT_BYTES", SEGMENT)
    monkeypatch.setattr(checkpoint, "_READ_BYTES", SEGMENT // 4)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_bytes(bytes(SIZE))
    return tmp_path / "model"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """The files that are read, once for each time."""
    files, segment = [], checkpoint._segment

    def counted(file, start):
        files.extend([file] * (start == 0))
        return segment(file, start)

    monkeypatch.setattr(checkpoint, "_segment", counted)
    return files


def change(file, offset):
    """Alter one byte in place, and put the modification time back, as `rsync -t` does."""
    before = file.stat()
    with file.open("r+b") as writer:
        os.pwrite(writer.fileno(), b"x", offset)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_any_byte_changes_the_digest(model, cache):
    digests = [digest_of(model, cache)]
    for offset in 0, 1023, 1024, SEGMENT - 1, SEGMENT, SIZE - 1:
        change(model / "model.safetensors", offset)
        digests.append(digest_of(model, cache))
    assert len(set(digests)) == len(digests)


def test_a_copy_or_a_folder_of_links_has_the_same_digest(model, cache, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    links = shutil.copytree(model, tmp_path / "links", copy_function=os.symlink)
    assert digest_of(model, cache) == digest_of(copy, cache) == digest_of(links, cache)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("encoder/model.safetensors", True),
        ("model.safetensors.index.json", True),
        ("hf_quant_config.json", True),
        ("modeling.py", True),
        ("README.md", False),
        ("optimizer.pt", False),
        ("checkpoint-500/model.safetensors", False),
        ("original/consolidated.00.pth", False),
        (".cache/part.bin", False),
    ],
)
def test_only_what_an_engine_may_load_counts(model, cache, name, counts):
    before = digest_of(model, cache)
    (model / name).parent.mkdir(exist_ok=True)
    (model / name).write_text("1")
    assert (digest_of(model, cache) != before) == counts


def test_a_folder_without_weights_has_no_digest(model, cache):
    (model / "model.safetensors").rename(model / "modeling.py")
    assert digest_of(model, cache) == ""


def test_ranks_that_start_together_and_later_starts_read_a_file_once(model, cache, reads):
    with ThreadPoolExecutor(4) as ranks:
        digests = set(ranks.map(digest_of, [model] * 4, [cache] * 4))
    assert digests == {digest_of(model, cache)}
    assert reads == list(model.iterdir())


def test_a_cache_that_is_damaged_or_cannot_be_written_costs_only_time(model, cache):
    expected = digest_of(model, cache)
    for record in cache.iterdir():
        record.write_bytes(record.read_bytes()[:16])
    assert digest_of(model, cache) == expected
    assert digest_of(model, model / "model.safetensors/cache") == expected


def test_a_frozen_process_does_not_stop_another_from_starting(model, cache, monkeypatch):
    monkeypatch.setattr(checkpoint, "_PATIENCE", 0.01)
    expected = digest_of(model, cache)
    (record,) = [each for each in cache.iterdir() if not each.suffix]
    record.unlink()
    with FileLock(record.with_suffix(".lock")):
        assert digest_of(model, cache) == expected


def test_an_image_with_fixed_times_is_read_at_each_start(model, cache, monkeypatch):
    monkeypatch.setattr(checkpoint, "_stamp_of", lambda _: checkpoint._Stamp(2, SIZE, 0, 0))
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_RDONLY))
    before = digest_of(model, cache)
    change(model / "model.safetensors", 0)
    assert digest_of(model, cache) != before


def test_a_file_that_changes_while_it_is_read_is_refused(model, cache, monkeypatch):
    monkeypatch.setattr(checkpoint, "_segment", lambda file, start: change(file, start) or b"")
    with pytest.raises(akv.ConfigError, match=r"model\.safetensors' changed while it was read"):
        digest_of(model, cache)
