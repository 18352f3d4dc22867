"""A newcomer who searches the source for a class finds one."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_in_the_source_have_the_same_name():
    places = defaultdict(list)
    for path in [*(ROOT / "akv").rglob("*.py"), *(ROOT / "transports").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert places["Runtime"] == ["akv/runtime/runtime.py"]
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
