"""Replay one seed and show what happened, or run a range of seeds."""

import argparse

from tests.simulation.checks import Violation
from tests.simulation.storm import run
from tests.simulation.transport import PATHS


def show(trace):
    for step in trace:
        print(*step)


parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
parser.add_argument("seed", type=int)
parser.add_argument("stop", type=int, nargs="?", help="run every seed below this one")
parser.add_argument("--paths", nargs="+", choices=PATHS, help="in place of those that it draws")
args = parser.parse_args()
try:
    if args.stop is None:
        show(run(args.seed, args.paths).trace)
    else:
        for seed in range(args.seed, args.stop):
            run(seed, args.paths)
        print(args.stop - args.seed, "seeds passed")
except (Exception, Violation) as error:
    show(getattr(error, "trace", []))
    raise
