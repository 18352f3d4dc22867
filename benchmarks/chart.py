"""The rates of large transfers, as an SVG file."""

import importlib
import os
from pathlib import Path
from typing import Any

from akv.errors import ConfigError

_Cases = list[dict[str, Any]]

_LINKS = {"local": "Same host", "tcp": "TCP", "network": "Between hosts"}
# Colours that the colour-blind can tell apart, and a marker each for print.
_CONTENDERS = {
    "akv_gbps": ("akv", "#0072b2", "o"),
    "nixl_gbps": ("Bare NIXL", "#e69f00", "s"),
    "gloo_gbps": ("gloo", "#009e73", "^"),
    "mooncake_gbps": ("Mooncake", "#cc79a7", "D"),
    "contiguous_gbps": ("One contiguous write", "#888888", ""),
    "copy_gbps": ("One device copy", "#000000", ""),
}
_STYLE = {
    "svg.fonttype": "none",  # text, where outlines would make most of the file
    "svg.hashsalt": "akv",  # ids are random without it
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "ytick.minor.left": False,
}


def check(path: Path) -> None:
    """Raise `ConfigError` if `draw` could not work."""
    if path.suffix.lower() != ".svg":
        raise ConfigError(f"--chart writes SVG, so name a file that ends in .svg, not {path}")
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise ConfigError(f"cannot write the chart to {path}")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError:
        raise ConfigError("--chart needs matplotlib: use `make bench`, which installs it") from None


def draw(report: dict[str, Any], path: Path) -> None:
    """Write the chart. Equal figures give an equal file."""
    with importlib.import_module("matplotlib.style").context(["default", _STYLE]):
        try:
            _figure(report).savefig(path, metadata={"Date": None})
        except OSError as error:
            raise ConfigError(f"cannot write the chart to {path}: {error.strerror}") from None


def _figure(report: dict[str, Any]) -> Any:
    """A row of panels for each part that was measured, and a column for each link."""
    rows = [(report[k], plot) for k, plot in (("cases", _lines), ("models", _bars)) if k in report]
    links = list(dict.fromkeys(case["link"] for case in rows[0][0]))
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(9, 0.4 + 3.3 * len(rows)), layout="constrained"
    )
    for row, (cases, plot) in zip(
        figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True
    ):
        panels = row.subplots(1, len(links), sharey=True, squeeze=False).flat
        for panel, link in zip(panels, links, strict=True):
            panel.set_title(_LINKS[link], loc="left", fontweight="bold")
            plot(panel, [case for case in cases if case["link"] == link])
    handles, labels = figure.axes[len(links) - 1].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    return figure


def _lines(panel: Any, cases: _Cases) -> None:
    sizes = [case["fragment_bytes"] for case in cases]
    for key, (name, colour, marker) in _CONTENDERS.items():
        if key in cases[0]:
            rates, dashes = [case[key] for case in cases], "-" if marker else "--"
            panel.loglog(sizes, rates, dashes, color=colour, marker=marker, ms=4, label=name)
    panel.set_xticks(sizes, [f"{n >> 10}K" if n >> 10 else str(n) for n in sizes])
    panel.yaxis.set_major_formatter("{x:g}")
    panel.minorticks_off()
    panel.grid(axis="y")
    panel.set(xlabel="Bytes in a fragment", ylabel="GB/s")
    panel.label_outer()


def _bars(panel: Any, cases: _Cases) -> None:
    keys = [key for key in _CONTENDERS if key in cases[0]]
    height = 0.85 / len(keys)
    for number, key in enumerate(keys):
        name, colour, _ = _CONTENDERS[key]
        places = [row + (number - (len(keys) - 1) / 2) * height for row in range(len(cases))]
        bars = panel.barh(places, [case[key] for case in cases], height, color=colour, label=name)
        panel.bar_label(
            bars, fmt=lambda rate: f"{rate:.{2 if rate >= 0.1 else 3}f}", padding=2, fontsize=7
        )
    panel.set_yticks(range(len(cases)), [case["model"].replace(", ", "\n", 1) for case in cases])
    panel.set(xlabel="GB/s", ylim=(len(cases) - 0.5, -0.5), xmargin=0.12)
