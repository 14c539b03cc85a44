"""Plots load tests, as images to embed. No text from a run is drawn: colours name the runs."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from shoal.loadtest.generator.outcomes import PHASES, Outcome
from shoal.loadtest.generator.runs import LoadRun

COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"
_MOST_POINTS = 1500  # of each run

Draw = Callable[[Axes, LoadRun, str], None]
"""Adds one run, in this colour."""


def plots(runs: Sequence[LoadRun]) -> Iterator[tuple[str, str]]:
    """Yields each plot's title and data URL."""
    kinds: list[tuple[str, str, str, Draw]] = [
        ("Time to first token", "seconds", "of requests", _first_tokens),
        ("Mean time between tokens", "seconds", "of requests", _between_tokens),
        ("First tokens through the run", "planned time, seconds", "seconds", _through_the_run),
        ("Open requests", "seconds", "requests", _open_requests),
    ]
    for title, x_label, y_label, draw in kinds:
        figure, axes = blank_figure(x_label, y_label)
        for run, colour in zip(runs, COLOURS, strict=False):
            draw(axes, run, colour)
        axes.set(xlim=(0, None), ylim=(0, None))
        yield title, data_url(figure)
    if any(run.summary.phases for run in runs):
        yield "Mean time to first token, by phase", _phases(runs)


def blank_figure(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Returns an empty figure with these labels on its axes."""
    figure = Figure(figsize=(5.6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def data_url(figure: Figure) -> str:
    """Returns a figure as an SVG image that a page can embed."""
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _stride(count: int) -> int:
    return count // _MOST_POINTS + 1


def _distribution(axes: Axes, values: list[float], total: int, target: float, colour: str) -> None:
    """Draws a cumulative distribution, with the target if that is near.

    The curve stops short of the top by the share of requests that have no such time.
    """
    if values:
        values.sort()
        places = [*range(0, len(values), _stride(len(values))), len(values) - 1]
        shares = [0, *((place + 1) / total for place in places)]
        axes.step([values[place] for place in [0, *places]], shares, where="post", color=colour)
        if target < 3 * values[-1]:
            axes.axvline(target, color=colour, linestyle=":")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _first_tokens(axes: Axes, run: LoadRun, colour: str) -> None:
    times = [outcome.ttft_s for outcome in run.requests if outcome.ttft_s is not None]
    _distribution(axes, times, len(run.requests), run.targets.ttft_s, colour)


def _between_tokens(axes: Axes, run: LoadRun, colour: str) -> None:
    times = [outcome.tbt_s for outcome in run.requests if outcome.tbt_s is not None]
    _distribution(axes, times, len(times), run.targets.tbt_s, colour)


def _through_the_run(axes: Axes, run: LoadRun, colour: str) -> None:
    def scatter(outcomes: list[Outcome], marker: str) -> None:
        times = [
            outcome.total_s if outcome.ttft_s is None else outcome.ttft_s for outcome in outcomes
        ]
        axes.scatter(
            [outcome.at_s for outcome in outcomes], times, 16, colour, marker=marker, alpha=0.7
        )

    sample = run.requests[:: _stride(len(run.requests))]
    judged = [
        outcome
        for outcome in sample
        if outcome.status != "unfinished" or outcome.is_late(run.targets)
    ]
    scatter([outcome for outcome in judged if outcome.is_good(run.targets)], "o")
    scatter([outcome for outcome in judged if not outcome.is_good(run.targets)], "x")


def _open_requests(axes: Axes, run: LoadRun, colour: str) -> None:
    changes = [(outcome.at_s, 1) for outcome in run.requests]
    changes += [
        (outcome.at_s + outcome.total_s, -1)
        for outcome in run.requests
        if outcome.status != "unfinished"
    ]
    changes.sort()
    counts, stride = list(accumulate(change for _, change in changes)), _stride(len(changes))
    axes.step([at_s for at_s, _ in changes][::stride], counts[::stride], where="post", color=colour)


def _phases(runs: Sequence[LoadRun]) -> str:
    figure, axes = blank_figure("", "seconds")
    width = 0.8 / len(runs)
    for number, (run, colour) in enumerate(zip(runs, COLOURS, strict=False)):
        places = [at - 0.4 + width * (number + 0.5) for at in range(4)]
        axes.bar(
            places, [run.summary.phases.get(name, 0) for name in PHASES[:4]], width, color=colour
        )
    axes.set_xticks(range(4), ["queue", "prefill", "handoff", "first step"])
    return data_url(figure)
