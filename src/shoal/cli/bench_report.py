"""The results of `shoal bench`, as text."""

from dataclasses import asdict

from shoal.cli.table import table
from shoal.loadtest.bench.basics import RatioSpread
from shoal.loadtest.bench.figures import Figures
from shoal.loadtest.bench.suite import Results


def describe(results: Results) -> str:
    setup = results.setup
    parts = [" on ".join(setup[name] for name in ("model", "processor") if name in setup)]
    if "dtype" in setup:
        parts = [
            "{model} in {dtype} on {device} ({processor}): {prefill} prefill and {decode} decode "
            "workers, {threads} thread(s) each and {borrowed_threads} borrowed".format(**setup)
        ]
    if results.first_token:
        rows = [
            [
                name,
                "{median:.3f} ({low:.3f}-{high:.3f})".format(**asdict(result.seconds)),
                "{median:.2f}x ({low:.2f}-{high:.2f})".format(**asdict(result.speedup)),
                f"{result.handoff_share:.1%}",
                result.transport,
            ]
            for name, result in results.first_token.items()
        ]
        title = "Time to first token at {tokens} tokens: median (range) of {rounds}".format(**setup)
        header = ["recipe", "seconds", "against exact", "in handoff", "transport"]
        parts.append(f"{title}\n{table(header, rows)}")
    if results.recall:
        counts = [
            [
                name,
                r.missed_numbers + r.missed_words,
                r.missed_numbers,
                r.missed_words,
                r.lost,
                r.gained,
            ]
            for name, r in results.recall.items()
        ]
        title = (
            f"{results.recall['exact'].questions} buried facts at {setup['question_tokens']} tokens"
        )
        header = ["recipe", "misses", "numbers", "words", "lost", "gained"]
        parts.append(f"{title}\n{table(header, counts)}")
    if results.footprint:
        parts.append(
            "Warm start {start_s:.1f} s; memory {memory_gib:.2f} GiB; "
            "idle at {idle_share_of_core:.1%} of a core".format(**asdict(results.footprint))
        )
    return "\n\n".join([*parts, *map(_tabulate, results.parts.values())])


def _tabulate(figures: Figures) -> str:
    if not figures.rows:
        return figures.title
    header = ["", *next(iter(figures.rows.values()))]
    rows = [[name, *map(_cell, row.values())] for name, row in figures.rows.items()]
    return f"{figures.title}\n{table(header, rows)}"


def _cell(value: object) -> str:
    if isinstance(value, RatioSpread):
        return f"{_cell(value.median)} ({_cell(value.low)}-{_cell(value.high)})"
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value)
