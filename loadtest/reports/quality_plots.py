"""Plots an evaluation: the frontier of speed and quality, and the loss by layer."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby

from matplotlib.ticker import PercentFormatter

from shoal.loadtest.quality.results import Estimate, Evaluation, EvaluationSummary
from shoal.loadtest.reports.plots import COLOURS, blank_figure, data_url
from shoal.loadtest.units import length
from shoal.services.evaluation.attribution import Attribution


def quality_plots(evaluation: Evaluation) -> Iterator[tuple[str, str]]:
    """Yields each plot's title and data URL."""
    measures: dict[str, Callable[[EvaluationSummary], Estimate | None]] = {
        "% of answers flipped": lambda summary: (
            summary.fidelity.answers_percent if summary.fidelity else None
        ),
        "KL": lambda summary: summary.main_kl,
        "points lost": _points_lost,
    }
    for tokens, group in groupby(evaluation.summaries, lambda summary: summary.tokens):
        summaries = list(group)
        for name, measure in measures.items():
            if points := [(summary, loss) for summary in summaries if (loss := measure(summary))]:
                yield f"Speed against {name}, at {length(tokens)}", _frontier(points, name)
    for name, attribution in evaluation.attribution.items():
        yield f"{name}: the KL that goes when one layer is true", _by_layer(attribution)


def _points_lost(summary: EvaluationSummary) -> Estimate | None:
    if summary.main_scores is None:
        return None
    change = summary.main_scores.change
    if change.low is None or change.high is None:
        return Estimate(-change.value)
    return Estimate(-change.value, -change.high, -change.low)


def _frontier(measured: Sequence[tuple[EvaluationSummary, Estimate]], loss_name: str) -> str:
    """Plots each recipe's loss against its speed.

    The line is the least loss at which each speed can be had.
    """
    figure, axes = blank_figure("speed-up of the first token", loss_name)
    points = [(summary.speed_up.value, summary.recipe, loss) for summary, loss in measured]
    points = sorted([(1.0, "exact", Estimate(0)), *points], key=lambda point: -point[0])
    least = list(accumulate((loss.value for _, _, loss in points), min))
    axes.step([speed for speed, _, _ in points], least, where="post", color="#999999")
    for speed, name, loss in points:
        if loss.low is not None and loss.high is not None:
            axes.vlines(speed, loss.low, loss.high, color=COLOURS[0], alpha=0.4)
        axes.plot(speed, loss.value, "o", color=COLOURS[0])
        axes.annotate(
            name, (speed, loss.value), (4, 4), textcoords="offset points", size=8, parse_math=False
        )
    axes.margins(x=0.15, y=0.1)
    return data_url(figure)


def _by_layer(attribution: Attribution) -> str:
    figure, axes = blank_figure("layer", "of the recipe's KL")
    parts = [
        ("keys", attribution.keys_by_layer, -0.2),
        ("values", attribution.values_by_layer, 0.2),
    ]
    if attribution.state_by_layer:
        parts.append(("recurrent state", attribution.state_by_layer, 0))
    for (name, shares, shift), colour in zip(parts, COLOURS, strict=False):
        axes.bar([at + shift for at in range(len(shares))], shares, 0.4, color=colour, label=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return data_url(figure)
