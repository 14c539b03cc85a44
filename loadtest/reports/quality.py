"""An evaluation's tables, for the terminal and the browser alike."""

from collections.abc import Iterator, Sequence
from itertools import compress, count

from shoal.loadtest.evaluation.results import Estimate, Evaluation, Scores, Summary
from shoal.loadtest.evaluation.statistics import ABLE
from shoal.loadtest.reports.tables import Table
from shoal.services.evaluation.questions import NEEDLE_TASKS, RULER_TASKS

DEPTHS = 5  # columns of a heat map
_WORST_LAYERS = 3


def length(tokens: int) -> str:
    return f"{tokens:,} tokens" if tokens else "your prompts"


def overview(evaluation: Evaluation) -> Table:
    rows = [
        [
            summary.recipe,
            length(summary.tokens),
            _shown(summary.speed_up, "{:.2f}"),
            *_scores(summary.main_scores),
            _shown(summary.main_kl, "{:.3f}"),
        ]
        for summary in evaluation.summaries
    ]
    return Table(["recipe", "at", "speed-up", "exact", "average", "change", "KL"], rows)


def by_task(summary: Summary) -> Table:
    rows = []
    for task, result in summary.tasks.items():
        is_left_out = task in RULER_TASKS and task not in summary.averaged
        drift = _shown(result.kl, "{:.3f}"), _shown(result.agreement, "{:.1f}")
        count = str(result.questions)
        if result.scores and result.scores.questions < result.questions:
            count += f", {result.scores.questions} scored"
        rows.append([task + " *" * is_left_out, count, *_scores(result.scores), *drift])
    for region, scores in summary.needles.items():
        rows.append([f"needles: {region}", str(scores.questions), *_scores(scores), "", ""])
    return Table(["task", "questions", "exact", "score", "change", "KL", "top-1 %"], rows)


def attribution(evaluation: Evaluation) -> Table:
    def worst(shares: Sequence[float]) -> str:
        layers = sorted(compress(count(), shares), key=shares.__getitem__, reverse=True)
        return ", ".join(f"{layer} ({shares[layer]:.0%})" for layer in layers[:_WORST_LAYERS])

    rows = []
    header = ["recipe", "KL", "true keys return", "most in layers", "true values", "most in layers"]
    for name, own in evaluation.attribution.items():
        rows.append([name, f"{own.kl:.3f}", f"{own.keys:.0%}", worst(own.keys_by_layer)])
        rows[-1] += [f"{own.values:.0%}", worst(own.values_by_layer)]
        if own.state_by_layer is not None:
            rows[-1] += [f"{own.state:.0%}", worst(own.state_by_layer)]
    if any(own.state_by_layer for own in evaluation.attribution.values()):
        header += ["true recurrent state", "most in layers"]
    return Table(header, rows)


def heat_map(evaluation: Evaluation, recipe: str) -> dict[int, list[tuple[float, int] | None]]:
    """By length and then by depth: the needles' mean points, and how many there were."""
    cells: dict[int, list[list[float]]] = {}
    for paper in sorted(evaluation.papers, key=lambda paper: paper.tokens):
        for answer in paper.answers:
            if answer.task in NEEDLE_TASKS[:2] and answer.place is not None:
                row = cells.setdefault(paper.tokens, [[] for _ in range(DEPTHS)])
                depth = DEPTHS * answer.place // answer.prompt_tokens
                row[depth].append(100 * (answer.marks[recipe].score or 0))
    return {
        tokens: [(sum(cell) / len(cell), len(cell)) if cell else None for cell in row]
        for tokens, row in cells.items()
    }


def remarks(evaluation: Evaluation) -> Iterator[str]:
    average = "of the RULER-style tasks, in points out of 100, and its KL is on prose"
    if any(not summary.tokens or "video" in summary.tasks for summary in evaluation.summaries):
        average = "in points out of 100"
    yield (
        f"Speed-up is of the first token, against exact. The average is {average}. "
        "Brackets are 95% intervals."
    )
    if any(
        task in RULER_TASKS and task not in summary.averaged
        for summary in evaluation.summaries
        for task in summary.tasks
    ):
        yield f"* Exact scores under {ABLE} here, so the task is left out of the average."
    yield from evaluation.notes


def _scores(scores: Scores | None) -> list[str]:
    if scores is None:
        return ["", "", ""]
    return [f"{scores.exact:.1f}", f"{scores.score:.1f}", _shown(scores.change, "{:+z.1f}")]


def _shown(estimate: Estimate | None, form: str) -> str:
    if estimate is None:
        return ""
    if estimate.low is None or estimate.high is None:
        return form.format(estimate.value)
    return "{} [{}, {}]".format(*map(form.format, (estimate.value, estimate.low, estimate.high)))
