"""Builds an evaluation's tables, for the terminal and the browser alike."""

from collections.abc import Iterator, Sequence
from itertools import compress, count, groupby

from shoal.loadtest.quality.results import Estimate, Evaluation, EvaluationSummary, Fidelity, Scores
from shoal.loadtest.quality.statistics import PASSING_POINTS
from shoal.loadtest.reports.tables import Table
from shoal.loadtest.units import length
from shoal.services.evaluation.flips import SURE
from shoal.services.evaluation.questions import NEEDLE_TASKS, RULER_TASKS

DEPTHS = 5  # columns of a heat map
_WORST_LAYERS = 3
_FLIPS = ("answers flipped", "%", "tokens flipped", "%")


def overviews(evaluation: Evaluation) -> list[Table]:
    """Returns the table of speed and scores, and that of flips if they were counted."""
    return [table for table in (_speed(evaluation), _fidelity(evaluation)) if table.rows]


def _fidelity(evaluation: Evaluation) -> Table:
    rows = []
    for tokens, group in groupby(evaluation.summaries, lambda summary: summary.tokens):
        summaries = list(group)
        counted = [(summary.recipe, summary.fidelity) for summary in summaries]
        counted.append(("(floor)", summaries[0].floor))
        rows += [
            [name, length(tokens), *_flips(fidelity)] for name, fidelity in counted if fidelity
        ]
    return Table(["recipe", "at", *_FLIPS], rows)


def fidelity_by_task(summary: EvaluationSummary) -> Table:
    """Returns each task's flips and losses. What needs the floor is left out without one."""
    rows = []
    for task, result in summary.tasks.items():
        scores, floor = result.scores, result.floor
        row = [
            task,
            *_flips(result.fidelity),
            _with_interval(scores.lost if scores else None, "{:.1f}"),
        ]
        if floor:
            row.append(_with_interval(scores.lost_beyond_rounding if scores else None, "{:z.1f}"))
            row.append(f"{floor.flipped_answers}, {floor.flipped_tokens}")
        rows.append(row)
    of_floor = ["beyond rounding's", "floor: answers, tokens"] if summary.floor else []
    for kind, fidelity in summary.everyday.items():
        rows.append([f"everyday: {kind}", *_flips(fidelity), "", *[""] * len(of_floor)])
    return Table(["task", *_FLIPS, "points lost", *of_floor], rows)


def _speed(evaluation: Evaluation) -> Table:
    rows = [
        [
            summary.recipe,
            length(summary.tokens),
            _with_interval(summary.speed_up, "{:.2f}"),
            *_scores(summary.main_scores),
            _with_interval(summary.main_kl, "{:.3f}"),
        ]
        for summary in evaluation.summaries
    ]
    return Table(["recipe", "at", "speed-up", "exact", "average", "change", "KL"], rows)


def by_task(summary: EvaluationSummary) -> Table:
    """Returns each task's scores and its divergence from `exact`."""
    rows = []
    for task, result in summary.tasks.items():
        is_left_out = task in RULER_TASKS and task not in summary.averaged
        drift = _with_interval(result.kl, "{:.3f}"), _with_interval(result.agreement, "{:.1f}")
        count = str(result.questions)
        if result.scores and result.scores.questions < result.questions:
            count += f", {result.scores.questions} scored"
        rows.append([task + " *" * is_left_out, count, *_scores(result.scores), *drift])
    for region, scores in summary.needles.items():
        rows.append([f"needles: {region}", str(scores.questions), *_scores(scores), "", ""])
    return Table(["task", "questions", "exact", "score", "change", "KL", "top-1 %"], rows)


def attribution(evaluation: Evaluation) -> Table:
    """Returns how much of each recipe's KL goes when the true keys or values are put back."""

    def worst(shares: Sequence[float]) -> str:
        layers = sorted(compress(count(), shares), key=shares.__getitem__, reverse=True)
        return ", ".join(f"{layer} ({shares[layer]:.0%})" for layer in layers[:_WORST_LAYERS])

    rows = []
    header = ["recipe", "KL", "true keys return", "most in layers", "true values", "most in layers"]
    for name, cause in evaluation.attribution.items():
        rows.append([name, f"{cause.kl:.3f}", f"{cause.keys:.0%}", worst(cause.keys_by_layer)])
        rows[-1] += [f"{cause.values:.0%}", worst(cause.values_by_layer)]
        if cause.state_by_layer is not None:
            rows[-1] += [f"{cause.state:.0%}", worst(cause.state_by_layer)]
    if any(cause.state_by_layer for cause in evaluation.attribution.values()):
        header += ["true recurrent state", "most in layers"]
    return Table(header, rows)


def heat_map(evaluation: Evaluation, recipe: str) -> dict[int, list[tuple[float, int] | None]]:
    """Returns the needles' mean points and their number, by prompt length and then by depth."""
    cells: dict[int, list[list[float]]] = {}
    for record in sorted(evaluation.papers, key=lambda record: record.tokens):
        for answer in record.answers:
            if answer.task in NEEDLE_TASKS[:2] and answer.place is not None:
                row = cells.setdefault(record.tokens, [[] for _ in range(DEPTHS)])
                depth = DEPTHS * answer.place // answer.prompt_tokens
                row[depth].append(100 * (answer.marks[recipe].score or 0))
    return {
        tokens: [(sum(cell) / len(cell), len(cell)) if cell else None for cell in row]
        for tokens, row in cells.items()
    }


def remarks(evaluation: Evaluation) -> Iterator[str]:
    """Yields the notes that explain the tables."""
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
        yield f"* Exact scores under {PASSING_POINTS} here, so the task is left out of the average."
    if any(summary.fidelity for summary in evaluation.summaries):
        yield (
            f"A flip is a place where exact gives its token more than {SURE}, and the recipe "
            "prefers another. Tokens are counted at such sure places. Points lost are those of "
            "the questions on which exact did better, whatever was gained on others."
        )
    yield from evaluation.notes


def _flips(fidelity: Fidelity | None) -> list[str]:
    if fidelity is None:
        return [""] * len(_FLIPS)
    return [
        f"{fidelity.flipped_answers:,} of {fidelity.answers:,}",
        _with_interval(fidelity.answers_percent, "{:.1f}"),
        f"{fidelity.flipped_tokens:,} of {fidelity.sure_tokens:,}",
        _with_interval(fidelity.tokens_percent, "{:.2f}"),
    ]


def _scores(scores: Scores | None) -> list[str]:
    if scores is None:
        return ["", "", ""]
    return [f"{scores.exact:.1f}", f"{scores.score:.1f}", _with_interval(scores.change, "{:+z.1f}")]


def _with_interval(estimate: Estimate | None, form: str) -> str:
    if estimate is None:
        return ""
    if estimate.low is None or estimate.high is None:
        return form.format(estimate.value)
    return "{} [{}, {}]".format(*map(form.format, (estimate.value, estimate.low, estimate.high)))
