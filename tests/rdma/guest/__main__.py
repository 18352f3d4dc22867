"""Run a command in an emulated guest that has Soft-RoCE devices.

    .venv/bin/python -m tests.rdma.guest akv doctor
    .venv/bin/python -m tests.rdma.guest env UCX_TLS=rc_verbs,ud_verbs,self python script.py

The command runs as root in the current directory, with this Python's environment first on its PATH
and none of your other variables. It sees the host's files, and what it writes is discarded. It has
no input and no network beyond the guest. Its output and errors both come to standard output.

Device rxe0 is on the interface rdma0 at 192.0.2.1, which is also in GUEST_ADDRESS. Device rxe1 is
on rdma1 at 192.0.2.2.

The exit status is the command's, or 125 if the guest itself failed.
"""

import argparse
import signal
import sys

from tests.rdma.guest import GuestError, machine


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.rdma.guest",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--devices", type=int, choices=range(5), help="how many (default: 2)")
    parser.add_argument("--memory", help="the guest's memory (default: 6G)")
    parser.add_argument("--timeout", type=float, help="seconds until it is stopped (default: 3600)")
    parser.add_argument("command", nargs=argparse.REMAINDER, default=[])
    options = vars(parser.parse_args())
    if not options["command"]:
        parser.error("name a command to run")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to tidy up
    try:
        return machine.run(**options)
    except GuestError as error:
        print(f"RDMA guest: {error}", file=sys.stderr)
        return 125
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
