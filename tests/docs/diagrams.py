"""Write the docs' state diagrams from the tables in `akv/protocol/states.py`. See `make docs`.

A page marks a diagram's place with `<!-- states: NAME -->` and `<!-- end -->`.
"""

import re
from collections import defaultdict
from pathlib import Path

from akv.protocol import states

TABLES = {name: table for name, table in vars(states).items() if re.fullmatch("[A-Z]+", name)}
PAGES = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
MARKED = re.compile(r"(<!-- states: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def diagram(table):
    lines = ["```mermaid", "stateDiagram-v2", f"    [*] --> {next(iter(table)).name}"]
    for state, row in table.items():
        events = defaultdict(list)
        for event, following in row.items():
            events[following].append(event.value)
        for following, labels in events.items():
            lines.append(f"    {state.name} --> {following.name}: {'<br>or '.join(labels)}")
    lines += ["```", "", "| State | Meaning |", "|---|---|"]
    lines += [f"| `{state.name}` | {state.value} |" for state in table]
    return "\n".join(lines) + "\n"


def updated(text):
    return MARKED.sub(lambda match: match[1] + diagram(TABLES[match[2]]) + match[3], text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated(page.read_text()))
