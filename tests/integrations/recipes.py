"""Reading the recipes in docs/migrating.md, for the engines' suites to run and to check."""

import re
import shlex
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from tests.support.inference import until

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"


class Command(NamedTuple):
    environment: dict[str, str]
    words: list[str]

    def value_of(self, flag):
        return self.words[self.words.index(flag) + 1]

    def without(self, *flags):
        """Return the words, less each of `flags` and its value."""
        pairs = zip([None, *self.words], self.words, strict=False)
        return [word for before, word in pairs if word not in flags and before not in flags]

    def with_ports(self, ports):
        """Return the words, with each port that is a key of `ports` replaced."""
        pattern = re.compile(rf"\b({'|'.join(ports)})$")
        return [pattern.sub(lambda found: str(ports[found[0]]), word) for word in self.words]


class Recipe:
    """The section of the page that has the heading `title`."""

    def __init__(self, title):
        self._text = _section(PAGE.read_text(), "##", title)

    def commands(self, heading):
        """Return the commands of prefill, decode and the router, "Before" or "After"."""
        [block] = re.findall(r"```sh\n(.*?)```", _section(self._text, "###", heading), re.DOTALL)
        commands = []
        for line in block.replace("\\\n", "").split(" &\n")[:-1]:
            words = shlex.split(line)
            variables = list(takewhile(lambda word: "=" in word, words))
            environment = dict(each.split("=", 1) for each in variables)
            commands.append(Command(environment, words[len(variables) :]))
        return commands

    def names(self, heading, column=0):
        """Return all that is set as code in one column of the tables under `heading`."""
        lines = _section(self._text, "###", heading).splitlines()
        cells = [line.split("|")[1 + column] for line in lines if line.startswith("|")]
        names = {name for cell in cells for name in re.findall(r"`([^`]+)`", cell)}
        assert names
        return names


def source_of(*paths):
    """Join the text of these Python files, and of those in these folders."""
    files = [file for path in paths for file in ([path] if path.is_file() else path.rglob("*.py"))]
    return "".join(file.read_text() for file in files)


def total(metrics, name, *labels):
    """Add up the series of a Prometheus page that have `name` and all of `labels`."""
    series = re.findall(rf"^{name}{{(.*)}} (\S+)$", metrics, re.MULTILINE)
    values = [float(value) for own, value in series if all(each in own for each in labels)]
    return sum(values) if values else None


def check_metrics(recipe, decode, prefix):
    """Take the page's steps after one request, on a decode server with one rank."""

    def settled():
        page = decode.http.get("/metrics").text
        received = total(page, f"{prefix}akv_transfers_total", 'kind="receive"', 'outcome="ok"')
        held = [total(page, f"{prefix}akv_{kind}_bytes") for kind in ("leased", "quarantined")]
        return (received, held) == (1, [0, 0]) and page

    page = until(settled, 60)
    promised = {name for name in recipe.names("Metrics", 1) if name.startswith(prefix)}
    assert {name for name in promised if f"\n{name}" not in page} == set()


def _section(text, level, title):
    return re.search(rf"^{level} {re.escape(title)}\n(.*?)(?=^{level} |\Z)", text, re.M | re.S)[1]
