"""Fetches qemu, a kernel and a few tools from Debian, and unpacks them into a cache.

Nothing is installed. With Debian's `ibverbs-providers` on the host, every process that has made a
NIXL agent would crash as it exits, because it would hold two copies of libnl.
"""

import fcntl
import hashlib
import lzma
import os
import platform
import re
import shutil
import subprocess
import sys

from tests.rdma.guest import GuestError

KERNEL = "linux-image-6.12-amd64"
TOOLS = [
    *("qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"),
    *("busybox-static", "ibverbs-providers", "iproute2", "patchelf"),
]
# Soft-RoCE asks the kernel's crypto layer for CRC32 by name, so no dependency leads to that module.
MODULES = ["9pnet_virtio", "9p", "overlay", "veth", "bridge", "dummy", "crc32_generic", "rdma_rxe"]

# apt gets package lists of its own, so it needs no root and no earlier `apt-get update`.
_APT_SETTINGS = """
Dir::State::Lists "{folder}/lists";
Dir::Cache "{folder}";
Debug::NoLocking "true";
APT::Install-Recommends "false";
APT::Sandbox::User "root";
APT::Update::Error-Mode "any";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


class Packages:
    """The unpacked files. `modules` has the kernel's modules, named in the order to load them."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "root"
        self.kernel, self.modules = folder / "kernel", folder / "modules"
        self.libraries = self.root / "usr/lib/x86_64-linux-gnu"
        self.library_path = f"{self.libraries}:{self.root}/lib/x86_64-linux-gnu"

    @classmethod
    def cached_in(cls, cache):
        """Fetch them unless the cache has them. A change to the lists above fetches them again."""
        recipe = hashlib.sha256(repr((KERNEL, TOOLS, MODULES)).encode()).hexdigest()[:12]
        packages = cls(cache / recipe)
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not packages.folder.exists():
                print(f"Unpacking qemu and a kernel into {cache}, once", file=sys.stderr)
                shutil.rmtree(unfinished := cache / "unfinished", ignore_errors=True)
                cls(unfinished)._fetch()
                unfinished.rename(packages.folder)
        return packages

    def _fetch(self):
        if platform.machine() != "x86_64" or not shutil.which("apt-get"):
            raise GuestError("the guest is built from Debian 12's packages, on x86-64 and with apt")
        scratch = self.folder / "apt"
        for name in "lists/partial", "archives/partial":
            (scratch / name).mkdir(parents=True)
        (settings := scratch / "settings").write_text(_APT_SETTINGS.format(folder=scratch))
        apt = "apt-get", "--config-file", settings, "--quiet", "--yes"
        run(*apt, "update")

        run(*apt, "install", "--download-only", "--reinstall", *TOOLS)
        for archive in (scratch / "archives").glob("*.deb"):
            run("dpkg-deb", "--extract", archive, self.root)

        needs = run("apt-cache", "--config-file", settings, "depends", KERNEL)
        if not (image := re.search(r"Depends: (linux-image-\S+)", needs)):
            raise GuestError(f"apt does not know {KERNEL}, which is in Debian 12's security suite")
        run(*apt, "download", image[1], cwd=scratch)
        run("dpkg-deb", "--extract", *scratch.glob("*.deb"), scratch / "linux")
        self._keep_kernel(scratch / "linux")
        shutil.rmtree(scratch)

    def _keep_kernel(self, tree):
        [image] = tree.glob("boot/vmlinuz-*")
        image.rename(self.kernel)
        files = {_module_name(file.name): file for file in tree.rglob("*.ko.xz")}
        ordered = {}

        def visit(name):
            if name not in files:
                raise GuestError(f"{KERNEL} has no module {name}")
            if name not in ordered:
                code = lzma.decompress(files[name].read_bytes())
                needs = re.search(rb"\0depends=([^\0]*)", code)[1].decode()
                for other in filter(None, needs.split(",")):
                    visit(_module_name(other))
                ordered[name] = code

        for name in MODULES:
            visit(name)
        self.modules.mkdir()
        for number, (name, code) in enumerate(ordered.items()):
            (self.modules / f"{number:02}-{name}.ko").write_bytes(code)


def _module_name(text):
    return text.removesuffix(".ko.xz").replace("-", "_")


def run(*command, **options):
    """Return a command's output, or raise an error that quotes the end of it."""
    environment = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    if done.returncode:
        ending = "\n".join((done.stdout + done.stderr).splitlines()[-15:])
        raise GuestError(f"`{' '.join(map(str, command))}` failed:\n{ending}")
    return done.stdout
