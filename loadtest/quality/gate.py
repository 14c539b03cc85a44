"""Checks an evaluation against `--fail-above`. A limit on what was not measured is not met."""

from collections.abc import Iterator, Sequence

from shoal.loadtest.quality.results import EvaluationSummary
from shoal.loadtest.units import length
from shoal.services.evaluation.questions import MEASURED_ON

_AMOUNTS = {
    "flips": "a flip in {:.4g}% of its answers",
    "kl": "a kl of {:.4g}",
    "loss": "a loss of {:.4g}",
}


def breaches(
    summaries: Sequence[EvaluationSummary], limits: Sequence[tuple[str, float]]
) -> Iterator[str]:
    """Yields a message for each limit that some recipe is over."""
    for measure, limit in limits:
        judged = [summary for summary in summaries if _was_asked(summary, measure)]
        if not judged:
            yield f"{measure} was not measured: no question with an answer was asked"
        for summary in judged:
            where, value = f"{summary.recipe} at {length(summary.tokens)}", _value(summary, measure)
            if summary.replaced == sum(result.questions for result in summary.tasks.values()):
                yield f"{where} was not measured: the service always used another recipe"
            elif value is None:
                yield f"{where} has no measured {measure}: exact could not give the answers"
            elif not value <= limit + 1e-9:
                yield f"{where} has {_AMOUNTS[measure].format(value)}, which is above {limit:g}"


def _was_asked(summary: EvaluationSummary, measure: str) -> bool:
    results = (result for task, result in summary.tasks.items() if task in MEASURED_ON[measure])
    return any(measure != "loss" or result.scores for result in results)


def _value(summary: EvaluationSummary, measure: str) -> float | None:
    if measure == "flips":
        return summary.fidelity.answers_percent.value if summary.fidelity else None
    if measure == "kl":
        return summary.main_kl.value if summary.main_kl else None
    scores = summary.main_scores
    return -scores.change.value if scores and scores.exact else None
