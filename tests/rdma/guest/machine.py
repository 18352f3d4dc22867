"""Runs one command in the guest, under qemu's software emulation."""

import compileall
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rdma.guest import GuestError, ramdisk
from tests.rdma.guest.packages import Packages

PROJECT = Path(__file__).resolve().parents[3]
CACHE = PROJECT / ".rdma-guest"
_PR_SET_PDEATHSIG = 1


def run(command, *, devices=2, memory="6G", timeout=3600):
    """Copy the command's output to ours as it comes, and return its exit status."""
    packages = Packages.cached_in(CACHE)
    for name in "akv", "transports", "tests":  # the guest would take far longer, at every boot
        compileall.compile_dir(PROJECT / name, quiet=2)
    with tempfile.TemporaryDirectory(prefix="akv-guest-") as name:
        folder = Path(name)
        console, status = folder / "console", folder / "status"
        disk = ramdisk.build(packages, folder, command, devices)
        try:
            _emulate(packages, _options(packages, disk, memory, console, status), timeout)
        except subprocess.TimeoutExpired:
            raise GuestError(f"the guest was stopped after {timeout:g} s{_end(console)}") from None
        if not (text := status.read_text().strip()):
            raise GuestError(f"the guest stopped before the command had ended{_end(console)}")
        return int(text)


def _options(packages, disk, memory, console, status):
    return [
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"),
        *("-L", packages.root / "usr/share/qemu", "-L", packages.root / "usr/share/seabios"),
        # This processor has what NumPy needs and no AVX, which is slow to emulate.
        *("-accel", "tcg,thread=multi", "-cpu", "Westmere", "-smp", "2", "-m", memory),
        *("-kernel", packages.kernel, "-initrd", disk, "-serial", f"file:{console}"),
        *("-append", "console=ttyS0 loglevel=4 panic=-1 mitigations=off init_on_alloc=0"),
        *("-fsdev", "local,id=files,path=/,readonly=on,security_model=none,multidevs=remap"),
        *("-device", "virtio-9p-pci,fsdev=files,mount_tag=files", "-device", "virtio-serial-pci"),
        *("-chardev", "stdio,id=output,signal=off"),
        *("-device", "virtserialport,chardev=output,name=output"),
        *("-chardev", f"file,id=status,path={status}"),
        *("-device", "virtserialport,chardev=status,name=status"),
    ]


def _emulate(packages, options, timeout):
    libraries = {
        "LD_LIBRARY_PATH": packages.library_path,
        "QEMU_MODULE_DIR": str(packages.libraries / "qemu"),
    }
    sys.stdout.flush()
    # qemu makes its output non-blocking, so it gets a pipe of its own. It also closes that output
    # when its input ends, so the input is a pipe that stays open.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as copier:
        qemu = subprocess.Popen(
            [packages.root / "usr/bin/qemu-system-x86_64", *options],
            stdin=subprocess.PIPE,
            stdout=copier.stdin,
            env=os.environ | libraries,
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        with qemu:
            try:
                qemu.wait(timeout)
            finally:
                qemu.kill()
    if qemu.returncode:
        raise GuestError(
            f"qemu ended with status {qemu.returncode}. If it lacks a library, delete {CACHE}."
        )


def _end(console):
    lines = console.read_text(errors="replace").splitlines()[-40:]
    return "".join([". Its console ended with:" * bool(lines), *(f"\n  {line}" for line in lines)])
