"""Builds the files that the guest starts from: its first process, its modules and the command."""

import os
import shlex
import stat
import sys
import sysconfig
from pathlib import Path

from tests.rdma.guest import MARK, GuestError
from tests.rdma.guest.packages import run


def build(packages, folder, command, devices):
    """Write the initial RAM disk into `folder`, and return its path."""
    files = {
        "init": Path(__file__).with_name("init.sh").read_bytes(),
        "busybox": (packages.root / "bin/busybox").read_bytes(),
        "provider": _provider(packages, folder),
        "settings": _settings(packages, devices).encode(),
        "command": _script(command).encode(),
    }
    files |= {module.name: module.read_bytes() for module in packages.modules.iterdir()}
    entries = [_entry(number, *file) for number, file in enumerate(files.items(), 1)]
    (path := folder / "ramdisk").write_bytes(b"".join([*entries, _entry(0, "TRAILER!!!", b"")]))
    return path


def _provider(packages, folder):
    """Soft-RoCE's driver for libibverbs, linked to the copy of that library in NIXL's wheel."""
    site = Path(sysconfig.get_path("platlib"))
    names = {library.name for library in site.glob("nixl*.libs/libibverbs-*")}
    if len(names) != 1:
        raise GuestError(
            f"NIXL's wheels in {site} should bring one libibverbs, and they bring {len(names)}. "
            "Start the guest with the Python of the project's .venv."
        )
    [original], patched = packages.libraries.glob("libibverbs/librxe-*.so"), folder / "provider"
    patchelf = packages.root / "usr/bin/patchelf"
    run(patchelf, "--replace-needed", "libibverbs.so.1", *names, "--output", patched, original)
    return patched.read_bytes()


def _settings(packages, devices):
    [provider] = packages.libraries.glob("libibverbs/librxe-*.so")
    values = {
        "devices": devices,
        "provider_name": provider.name,
        "tools": packages.root,
        "tool_libraries": packages.library_path,
    }
    return "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())


def _script(command):
    variables = {
        MARK: "1",
        "GUEST_ADDRESS": "192.0.2.1",
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
        "OMP_WAIT_POLICY": "passive",
    }
    words = ["/usr/bin/env", "-i", "-C", os.getcwd(), *map("=".join, variables.items()), *command]
    return f"exec {shlex.join(words)}\n"


def _entry(inode, name, content):
    """One executable file in the "newc" format of cpio, which is what the kernel unpacks."""
    name = name.encode() + b"\0"
    fields = inode, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name), 0
    header = b"070701" + b"".join(b"%08x" % field for field in fields) + name
    return b"".join(part + bytes(-len(part) % 4) for part in (header, content))
