"""Check that akv, with all of its extras, can be installed beside the installed engine.

Usage: python -m tests.resolve vllm|sglang

uv resolves the engine's real requirements, GPU packages included, from the index's metadata alone.
"""

import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

PROJECT = Path(__file__).parents[1] / "pyproject.toml"
# Compiled packages that SGLang needs at releases which a mirror of PyPI may lack.
LEFT_OUT = {"vllm": (), "sglang": ("sgl-", "sglang-kernel", "tml-renderers", "flashinfer")}


def main(engine):
    wanted = [
        line
        for line in requires(engine)
        if "extra ==" not in line and not line.startswith(LEFT_OUT[engine])
    ]
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "--quiet",
        "--all-extras",
        PROJECT,
        "-",
    ]
    done = subprocess.run(command, input="\n".join(wanted), text=True, stdout=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"akv cannot be installed beside {engine} {version(engine)}")
    print(f"akv and its extras resolve beside {engine} {version(engine)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
