"""What has been stored must stay readable. Never regenerate `samples/`: add to it."""

import hashlib
import shutil
import struct
from pathlib import Path

import msgspec
import pytest
import torch
import xxhash

import akv
from tests.support.stores import files_of

SAMPLES = Path(__file__).parents[1] / "samples"
SCOPE = akv.Scope(model="sample", revision="1", rope={"theta": 10000})
PROMPT = akv.Prompt([5, 4, 3, 2], salt="tenant", adapter="lora-1", media={2: "image"})
PAGES = {"full": [1, 0], "window": [akv.NO_PAGE, 1], "state": [1]}


def tensors():
    """Each element is its own place in its tensor."""
    shapes = {"full": (2, 2, 2, 2, 3), "window": (2, 2, 3), "state": (2, 4)}
    return {
        n: torch.arange(torch.Size(s).numel(), dtype=torch.int16).view(s) for n, s in shapes.items()
    }


def runtime(memory, folder):
    full = akv.Buffers({0: memory["full"]}, "kv page token head dim")
    window = akv.Buffers({1: memory["window"]}, "page token dim", format="packed")
    state = akv.Buffers({2: memory["state"]}, "page channel", role="conv")
    groups = {
        "full": akv.Group(full),
        "window": akv.Group(window, window=3),
        "state": akv.Group(state, state=True),
    }
    return akv.Runtime(akv.Cache(groups), SCOPE, transport="tcp", stores=[folder])


@pytest.mark.parametrize("version", [1])
async def test_a_stored_sample_is_found_and_read(tmp_path, version):
    shutil.copytree(SAMPLES / f"format-{version}", tmp_path / "akv-store/entries")
    memory = {name: torch.full_like(tensor, -1) for name, tensor in tensors().items()}
    async with runtime(memory, tmp_path) as reader:
        assert await reader.lookup(PROMPT) == 4
        assert (await reader.fetch(PROMPT, PAGES)).tokens == 4
    assert torch.equal(memory["full"], tensors()["full"])
    assert all(torch.equal(memory[name][1], tensors()[name][1]) for name in ("window", "state"))


async def test_an_entry_is_named_and_laid_out_as_the_docs_say(tmp_path):
    async with runtime(tensors(), tmp_path) as writer:
        await writer.publish(PROMPT, PAGES)

    def sha256(*parts):
        return hashlib.sha256(b"".join(parts)).digest()

    axes = '[["head",2],["token",null],["dim",3]]'
    layout = f'[2,2,null,0,[[0,"key","int16","",{axes}],[0,"value","int16","",{axes}]]]'
    owner = sha256(*map(msgspec.msgpack.encode, [["tenant", "lora-1"], [2, "image"]]))
    root = sha256(f"akv entry 1 {writer.digest} {layout}".encode())
    name = sha256(root, owner, sha256(struct.pack("<4q", 5, 4, 3, 2))).hex() + "01"
    payload = tensors()["full"][:, 0, :, 1].numpy().tobytes()  # the second page's second head
    checksum = xxhash.xxh3_128(name.encode() + payload).digest()
    stored = {path.name: path.read_bytes() for path in files_of(tmp_path)}
    assert stored[name] == b"akve" + struct.pack("<IQ", 1, len(payload)) + checksum + payload
