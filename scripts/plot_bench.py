"""Draws time to first token and decode rate from `shoal bench --json`, a row for each file."""

import json
from argparse import ArgumentParser
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_OURS = "#08306b", "#2171b5", "#6baed6", "#9e9ac8"
_PEERS = "#d55e00", "#e69f00", "#cc79a7", "#555555"
_PANELS = (
    ("lengths", "seconds", "time to first token, s (lower is better)", "prompt tokens"),
    ("decode", "tokens/s", "decode, tokens/s (higher is better)", "streams x context"),
)


def draw(axes: Axes, rows: dict[str, Any], column: str, peers: list[str]) -> None:
    """Bars are medians, and whiskers the range. A row is named "SERVER at SIZE"."""
    spreads: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, row in rows.items():
        name, _, size = key.rpartition(" at ")
        spreads[name][size] = row[column]
    width = 0.86 / len(spreads)
    for number, (name, own) in enumerate(spreads.items()):
        palette, index = (_PEERS, peers.index(name)) if name in peers else (_OURS, number)
        medians = [one["median"] for one in own.values()]
        bars = axes.bar(
            [at - 0.43 + width * (number + 0.5) for at in range(len(own))],
            medians,
            width,
            yerr=[
                [one["median"] - one["low"] for one in own.values()],
                [one["high"] - one["median"] for one in own.values()],
            ],
            error_kw={"linewidth": 0.8, "ecolor": "#444444"},
            color=palette[index % len(palette)],
            label=name if name in peers else f"Shoal {name}",
        )
        labels = [f"{value:.0f}" if value >= 10 else f"{value:.1f}" for value in medians]
        axes.bar_label(bars, labels, fontsize=7, padding=1)
        axes.set_xticks(range(len(own)), list(own))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, loc="upper left")
    axes.margins(y=0.3)


def plot(results: list[dict[str, Any]], out: Path) -> None:
    figure = Figure(figsize=(9.6, 3 * len(results)), layout="constrained")
    for result, row in zip(results, figure.subplots(len(results), 2, squeeze=False), strict=True):
        model = Path(result["setup"]["model"]).name
        for axes, (part, column, title, across) in zip(row, _PANELS, strict=True):
            draw(axes, result["parts"][part]["rows"], column, result["setup"]["peers"])
            axes.set_title(f"{model}: {title}", fontsize=9)
            axes.set_xlabel(across)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shoal"}):
        figure.savefig(out, dpi=120, metadata={"Date": None})


def _read(path: Path) -> dict[str, Any]:
    try:
        result: dict[str, Any] = json.loads(path.read_text())
        if all(result["parts"][part]["rows"] for part, *_ in _PANELS):
            return result
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError):
        pass
    raise SystemExit(f"{path} does not hold the parts lengths and decode of `shoal bench`")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="JSON")
    parser.add_argument("--out", type=Path, required=True, help="an SVG or PNG file")
    arguments = parser.parse_args()
    plot([_read(path) for path in arguments.files], arguments.out)


if __name__ == "__main__":
    main()
