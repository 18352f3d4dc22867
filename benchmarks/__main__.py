import os
import sys
from pathlib import Path

from benchmarks.command import main

# The workers do not look in the current directory, and this package is not installed.
_path = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _path))
sys.exit(main())
