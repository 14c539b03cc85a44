"""Turns results into rows of text, which the terminal and the HTML reports both show."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shoal.loadtest.generator.outcomes import Spread, Summary
from shoal.loadtest.generator.runs import LoadRun, Sweep
from shoal.loadtest.tuning.results import Cell, Tuning
from shoal.loadtest.units import rate, seconds
from shoal.services.capacity.model import LatencyTargets

_MOST_ERRORS = 5
_SAMPLES_NEEDED = {"p50": 2, "p90": 10, "p99": 100}  # so that one can lie beyond it
_PHASE_NAMES = {
    "queue_s": "queue",
    "prefill_s": "prefill",
    "handoff_s": "handoff",
    "first_token_s": "first step",
    "decode_s": "decode",
}


class Table(NamedTuple):
    """Holds a header and rows of text."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def figures(run: LoadRun) -> dict[str, str]:
    """Returns a load test's main figures by label, leaving out those that it lacks."""
    summary = run.summary
    statuses = {
        "refused": summary.refused,
        "failed": summary.failed,
        "unfinished": summary.unfinished,
    }
    offered = f"{rate(run.offered_rate)} requests a second" if run.offered_rate else "all at once"
    phases = (f"{_PHASE_NAMES.get(name, name)} {seconds(s)}" for name, s in summary.phases.items())
    found = {
        "Server": " at ".join(filter(None, [run.model, run.server])),
        "Load": (f"{run.concurrency} at a time" if run.concurrency else offered)
        + f"; {'interrupted' if run.interrupted else 'done'} after {seconds(summary.duration_s)}",
        "Targets": describe_targets(run.targets),
        "Highest rate": _highest_rate(run.sweep) if run.sweep else "",
        "Goodput": f"{rate(summary.goodput)} requests a second; {summary.attainment:.1%} met both",
        "Requests": ", ".join(
            [f"{summary.ok:,} answered", *(f"{n:,} {s}" for s, n in statuses.items() if n)]
        ),
        "Throughput": f"{rate(summary.throughput)} requests and "
        f"{rate(summary.output_tokens_per_s)} output tokens a second",
        "First token": _percentiles(summary.ttft_s, summary),
        "Between tokens": _percentiles(summary.tbt_s, summary, ", of each request's mean"),
        "Every gap": _percentiles(run.gaps_s, summary),
        "Whole request": _percentiles(summary.total_s, summary),
        "Mean by phase": ", ".join(phases),
        "Cache hits": ""
        if summary.hit_rate is None
        else f"{summary.hit_rate:.1%} of prompt tokens",
        **{f"Turn {number}": _turn(of_turn) for number, of_turn in run.turns.items()},
        "Recipes": ", ".join(f"{name} {count:,}" for name, count in summary.recipes.items()),
        "Pools": str(run.pools or ""),
        "Verdict": run.verdict.advice if run.verdict else "",
    }
    return {label: text for label, text in found.items() if text}


def compare(runs: Sequence[LoadRun], names: Sequence[str]) -> Table:
    """Returns several load tests' figures, in a column for each."""
    columns = [figures(run) for run in runs]
    labels = dict.fromkeys(
        label for column in sorted(columns, key=len, reverse=True) for label in column
    )
    return Table(
        ["", *names], [[label, *(column.get(label, "-") for column in columns)] for label in labels]
    )


def cautions(runs: Sequence[LoadRun]) -> list[str]:
    """Returns a warning if these runs cannot be compared."""
    differ = len({run.targets for run in runs}) > 1
    return ["Warning: these runs' targets differ, so their goodputs cannot be compared"] * differ


def remarks(run: LoadRun) -> list[str]:
    """Returns a run's warnings, its commonest errors and its notes."""
    errors = Counter(outcome.error for outcome in run.requests if outcome.error)
    return [
        *(f"Warning: {warning}" for warning in run.warnings),
        *(f"Error ({count:,}): {error}" for error, count in errors.most_common(_MOST_ERRORS)),
        *(f"Note: {note}" for note in run.notes),
    ]


def by_tenant(run: LoadRun) -> Table:
    rows = [[name, *_summary_cells(summary)] for name, summary in run.tenants.items()]
    return Table(["tenant", *_SUMMARY_HEADER], rows)


def sweep_steps(sweep: Sweep) -> Table:
    """Returns a row for each rate that a sweep tried."""
    rows = []
    for step in sorted(sweep.steps, key=lambda step: step.rate):
        cause = "targets missed" if step.summary.attainment < sweep.attainment else "queue grew"
        rows.append(
            [rate(step.rate), *_summary_cells(step.summary), "passed" if step.passed else cause]
        )
    return Table(["rate", *_SUMMARY_HEADER, "result"], rows)


def _turn(summary: Summary) -> str:
    first_token = f"first token p50 {seconds(summary.ttft_s.p50)}" if summary.ttft_s else ""
    hits = "" if summary.hit_rate is None else f"{summary.hit_rate:.1%} cached"
    return ", ".join(filter(None, [f"{summary.ok:,} answered", first_token, hits]))


def _highest_rate(sweep: Sweep) -> str:
    within = f"within the targets for {100 * sweep.attainment:g}% of requests"
    failed = min((step.rate for step in sweep.steps if not step.passed), default=0)
    if sweep.highest_rate is None:
        return f"none was {within}, down to {rate(failed)} requests a second"
    above = f"{rate(failed)} was too many" if failed else "no higher rate was tried"
    return f"{rate(sweep.highest_rate)} requests a second {within}; {above}"


def describe_targets(targets: LatencyTargets) -> str:
    return f"first token in {seconds(targets.ttft_s)}, then {seconds(targets.tbt_s)} between tokens"


def tuning_facts(tuning: Tuning) -> dict[str, str]:
    """Returns what a tuning assumed, by label."""
    costs = tuning.costs
    source = f"measured on {costs.date}: {costs.hardware}"
    if costs.source == "estimated":
        source = f"AN ESTIMATE from the data sheet, never checked on hardware: {costs.hardware}"
    return {
        "Model": costs.model,
        "Traffic": tuning.name,
        "Costs": source,
        "Targets": f"{describe_targets(tuning.targets)}, "
        f"for {100 * tuning.attainment:g}% of requests",
    }


def candidates(tuning: Tuning) -> Table:
    """Returns the best layouts, with their simulated goodput and latencies."""
    rows = [
        [
            str(candidate.layout),
            str(candidate.chunk_tokens),
            rate(candidate.goodput),
            rate(candidate.rate),
            seconds(candidate.ttft_p90_s),
            seconds(candidate.tbt_p90_s),
        ]
        for candidate in dict.fromkeys([tuning.best_split, tuning.exact_split, tuning.colocated])
        if candidate is not None
    ]
    return Table(["simulated", "chunk", "goodput", "at rate", "first p90", "between p90"], rows)


def confirmations(tuning: Tuning) -> Table:
    """Returns each finalist's real load test, beside the simulation of it."""
    rows = [
        [
            f"{confirmation.layout.prefill}:{confirmation.layout.decode} {how}",
            *_summary_cells(summary),
        ]
        for confirmation in tuning.confirmations
        for how, summary in (("real", confirmation.real), ("simulated", confirmation.simulated))
    ]
    return Table(["one short load", *_SUMMARY_HEADER], rows)


def heat_map(tuning: Tuning) -> tuple[list[str], dict[str, list[Cell | None]]]:
    """Returns the recipes, and their cells for each ratio of prefill to decode workers."""
    recipes = list(dict.fromkeys(["exact", *tuning.costs.recipes]))
    cells = {(cell.prefill, cell.recipe): cell for cell in tuning.heat_map}
    return recipes, {
        f"{cell.prefill}:{cell.decode}" if cell.prefill else "colocated": [
            cells.get((cell.prefill, recipe)) for recipe in recipes
        ]
        for cell in tuning.heat_map
    }


def cell_text(cell: Cell | None) -> str:
    """Formats a cell's goodput, with `~` before one that was only estimated."""
    return "" if cell is None else ("" if cell.simulated else "~") + rate(cell.goodput)


_SUMMARY_HEADER = "requests", "met both", "goodput", "first p50", "first p90", "between p50"


def _summary_cells(summary: Summary) -> list[str]:
    ttft, tbt = _supported(summary.ttft_s, summary), _supported(summary.tbt_s, summary)
    return [
        f"{summary.requests:,}",
        f"{summary.attainment:.0%}",
        rate(summary.goodput),
        seconds(ttft.get("p50")),
        seconds(ttft.get("p90")),
        seconds(tbt.get("p50")),
    ]


def _supported(spread: Spread | None, summary: Summary) -> dict[str, float]:
    """Returns the percentiles that have enough samples. Old records count only the answers."""
    if spread is None:
        return {}
    samples = spread.samples or summary.ok
    return {name: getattr(spread, name) for name, n in _SAMPLES_NEEDED.items() if samples >= n}


def _percentiles(spread: Spread | None, summary: Summary, of_what: str = "") -> str:
    if spread is None:
        return ""
    supported = _supported(spread, summary)
    listed = ", ".join(f"{name} {seconds(value)}" for name, value in supported.items())
    lacking = next((name for name in _SAMPLES_NEEDED if name not in supported), None)
    why = f"; {lacking} needs {_SAMPLES_NEEDED[lacking]} samples" if lacking else ""
    return f"{listed or seconds(spread.mean)}{of_what}{why}"
