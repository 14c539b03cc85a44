"""Plots time to first token against prompt length, and decode rate, from `shoal bench --json`.

Each file gets a row, with a panel for each of the parts `lengths` and `decode` that it holds.
"""

from argparse import ArgumentParser
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shoal.loadtest.records import read_json
from shoal.services.infra.errors import ShoalError

_SHOAL_COLOURS = "#08306b", "#2171b5", "#6baed6", "#9e9ac8"
_PEER_COLOURS = "#d55e00", "#e69f00", "#cc79a7", "#555555"

Cells = dict[str, dict[str, float]]
"""One server's median, low and high at each size."""

Styles = dict[str, dict[str, str]]
"""Each server's label and colour."""


def draw_first_token(axes: Axes, rows: dict[str, Any], styles: Styles) -> None:
    """Draws a line through each server's medians, with whiskers for the range."""
    for server, cells in _by_server(rows, "seconds").items():
        lengths, (medians, whiskers) = list(map(int, cells)), _medians_and_whiskers(cells)
        axes.errorbar(lengths, medians, whiskers, marker="o", ms=4, capsize=2, **styles[server])
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set(xlabel="prompt tokens", ylabel="seconds to first token", xlim=0, ylim=0)


def draw_decode(axes: Axes, rows: dict[str, Any], styles: Styles) -> None:
    """Draws a bar for each server's median, with whiskers for the range."""
    servers = _by_server(rows, "tokens/s")
    width = 0.86 / len(servers)
    for number, (server, cells) in enumerate(servers.items()):
        medians, whiskers = _medians_and_whiskers(cells)
        places = [at - 0.43 + width * (number + 0.5) for at in range(len(cells))]
        bars = axes.bar(places, medians, width, yerr=whiskers, ecolor="#444444", **styles[server])
        axes.bar_label(bars, fmt="%.0f", fontsize=7, padding=1)
        axes.set_xticks(range(len(cells)), list(cells))
    axes.set(xlabel="streams x context", ylabel="decoded tokens a second", ymargin=0.3)


_PANELS = {"lengths": draw_first_token, "decode": draw_decode}


def plot(results: list[dict[str, Any]], out: Path) -> None:
    """Writes the figure, in the format that the suffix of `out` names."""
    columns = max(len(_drawable(result)) for result in results)
    figure = Figure(figsize=(4.8 * columns, 3.2 * len(results)), layout="constrained")
    for row, result in enumerate(results):
        for column, (part, rows) in enumerate(_drawable(result).items()):
            axes = figure.add_subplot(len(results), columns, row * columns + column + 1)
            _PANELS[part](axes, rows, _styles(result))
            axes.set_title(Path(result["setup"]["model"]).name, fontsize=9)
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(frameon=False, fontsize=8, loc="upper left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shoal"}):
        figure.savefig(out, dpi=120, metadata={"Date": None})


def _drawable(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the rows of each part that has a panel, and that ran without failing."""
    parts = result.get("parts", {})
    return {name: parts[name]["rows"] for name in _PANELS if name in parts and parts[name]["rows"]}


def _styles(result: dict[str, Any]) -> Styles:
    """Gives a server one colour in all its panels: a blue one for each of Shoal's recipes."""
    peers = result["setup"]["peers"]
    servers = (name.rpartition(" at ")[0] for rows in _drawable(result).values() for name in rows)
    recipes = [server for server in dict.fromkeys(servers) if server not in peers]
    return {
        name: {"label": prefix + name, "color": colour}
        for names, prefix, colours in (
            (recipes, "Shoal ", _SHOAL_COLOURS),
            (peers, "", _PEER_COLOURS),
        )
        for name, colour in zip(names, cycle(colours))
    }


def _by_server(rows: dict[str, Any], column: str) -> dict[str, Cells]:
    servers: dict[str, Cells] = defaultdict(dict)
    for name, row in rows.items():
        server, _, size = name.rpartition(" at ")
        servers[server][size] = row[column]
    return servers


def _medians_and_whiskers(cells: Cells) -> tuple[list[float], list[list[float]]]:
    whiskers = [
        [abs(cell[end] - cell["median"]) for cell in cells.values()] for end in ("low", "high")
    ]
    return [cell["median"] for cell in cells.values()], whiskers


def _read(path: Path) -> dict[str, Any]:
    try:
        result = read_json(path)
    except ShoalError as error:
        raise SystemExit(str(error)) from error
    if not _drawable(result):
        raise SystemExit(f"{path} holds neither of the parts lengths and decode of `shoal bench`")
    return result


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="JSON")
    parser.add_argument("--out", type=Path, required=True, help="an SVG or PNG file")
    arguments = parser.parse_args()
    plot([_read(path) for path in arguments.files], arguments.out)


if __name__ == "__main__":
    main()
