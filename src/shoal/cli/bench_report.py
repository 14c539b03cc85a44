"""Formats the results of `shoal bench` as text."""

from collections.abc import Iterator
from dataclasses import asdict

from shoal.cli.table import table
from shoal.loadtest.bench.basics import MedianInterval, RatioSpread
from shoal.loadtest.bench.figures import Figures
from shoal.loadtest.bench.suite import BenchResults


def describe(results: BenchResults) -> str:
    """Returns a line on the setup, and then a table for each part."""
    setup = results.setup
    heading = " on ".join(setup[name] for name in ("model", "processor") if name in setup)
    if "dtype" in setup:
        heading = (
            "{model} in {dtype} on {device} ({processor}): {prefill} prefill and {decode} decode "
            "workers, {threads} thread(s) each and {borrowed_threads} borrowed".format(**setup)
        )
    return "\n\n".join([heading, *map(_tabulate, _all_figures(results))])


def _all_figures(results: BenchResults) -> Iterator[Figures]:
    if results.first_token:
        title = "Time to first token at {tokens} tokens: median (range) of {rounds}"
        rows = {
            name: {
                "seconds": measured.seconds,
                "times sooner": measured.speedup,
                "in handoff": f"{measured.handoff_share:.1%}",
                "transport": measured.transport,
            }
            for name, measured in results.first_token.items()
        }
        yield Figures(title.format(**results.setup), rows)
    if results.recall:
        title = f"Buried facts at {results.setup['question_tokens']} tokens"
        yield Figures(title, {name: asdict(recall) for name, recall in results.recall.items()})
    if results.footprint:
        title = (
            "Warm start {start_s:.1f} s; memory {memory_gib:.2f} GiB; "
            "idle at {idle_share_of_core:.1%} of a core"
        )
        yield Figures(title.format(**asdict(results.footprint)), {})
    yield from results.parts.values()


def _tabulate(figures: Figures) -> str:
    if not figures.rows:
        return figures.title
    header = ["", *(name.replace("_", " ") for name in next(iter(figures.rows.values())))]
    rows = [[name, *map(_cell, row.values())] for name, row in figures.rows.items()]
    return f"{figures.title}\n{table(header, rows)}"


def _cell(value: object) -> str:
    if isinstance(value, RatioSpread):
        return f"{_cell(value.median)} ({_cell(value.low)}-{_cell(value.high)})"
    if isinstance(value, MedianInterval):
        return f"{_cell(value.low)}-{_cell(value.high)} at {value.confidence:.0%}"
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value)
