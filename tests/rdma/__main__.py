"""Run the RDMA tests on this host's ports or, if it has none, in the guest.

The arguments are pytest's.
"""

import os
import sys

from tests.rdma.ports import active_ports
from tests.support.slowdown import EMULATED

# pytest compiles each plug-in's whole package anew, which is slow in the guest.
_PLUGINS = "--disable-plugin-autoload", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout"


def main():
    if ports := active_ports():
        print(f"Testing over {', '.join(port.name for port in ports)}", flush=True)
        command = "pytest", "-o", "testpaths=tests/rdma", "-rfEs", *_PLUGINS
    elif EMULATED:
        sys.exit("The guest has no active RDMA port.")
    else:
        print("This host has no active RDMA port, so an emulated guest runs the tests", flush=True)
        command = "tests.rdma.guest", "python", "-m", "tests.rdma"
    os.execv(sys.executable, [sys.executable, "-m", *command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
