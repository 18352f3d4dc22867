"""Replay one seed and show what happened, or run a range of seeds."""

import argparse

from tests.simulation.storm import run


def show(trace):
    for step in trace:
        print(*step)


parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
parser.add_argument("seed", type=int)
parser.add_argument("stop", type=int, nargs="?", help="run every seed below this one")
args = parser.parse_args()
try:
    if args.stop is None:
        show(run(args.seed).trace)
    else:
        print(sum(bool(run(seed)) for seed in range(args.seed, args.stop)), "seeds passed")
except Exception as error:
    show(getattr(error, "trace", []))
    raise
