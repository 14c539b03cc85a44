"""Shows and saves the results of `shoal loadtest`, `shoal tune` and `shoal eval`."""

import shlex
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.cli.table import printable, table
from shoal.loadtest.units import length
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import require_writable, write_atomically

if TYPE_CHECKING:
    from shoal.loadtest.generator.runs import LoadRun
    from shoal.loadtest.quality.results import Evaluation
    from shoal.loadtest.tuning.results import Tuning

_WIDTH = 100
_BAR = 12  # characters


def add_outputs(parser: ArgumentParser) -> None:
    """Adds --json and --html."""
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--html", type=Path, metavar="FILE", help="and a report for a browser")


def check_outputs(
    arguments: Namespace, outputs: Iterable[str], inputs: Iterable[Path | None]
) -> None:
    """Refuses, before the work, an output that cannot be written or would replace another file."""
    taken = {path.resolve() for path in inputs if path is not None}
    for name in outputs:
        if (path := getattr(arguments, name)) is None:
            continue
        if path.resolve() in taken:
            raise ShoalError(f"--{name}: {path} is also another of this command's files")
        if path.exists() and not path.is_file():
            raise ShoalError(f"--{name}: {path} is not a plain file")
        require_writable(path.parent)
        taken.add(path.resolve())


def deliver(record: "LoadRun | Tuning | Evaluation", json: Path | None, html: Path | None) -> None:
    """Writes a result to the files that were asked for, and prints it even if that fails."""
    from shoal.loadtest.records import write_record

    try:
        if json is not None:
            write_record(json, record)
        if html is not None:
            from shoal.loadtest.reports.pages import page_of

            write_atomically(html, page_of(record))
    finally:
        if record.kind == "loadtest":
            print(describe_run(record))
        elif record.kind == "tune":
            print(describe_tuning(record))
        else:
            print(describe_evaluation(record))


def describe_run(run: "LoadRun") -> str:
    """Formats a load test for the terminal."""
    from shoal.loadtest.reports import tables

    parts = [printable(run.name) + "\n" + _labelled(tables.figures(run))]
    if run.sweep:
        parts.append(table(*tables.sweep_steps(run.sweep)))
    if run.tenants:
        parts.append(table(*tables.by_tenant(run)))
    return "\n\n".join(filter(None, [*parts, _paragraphs(tables.remarks(run))]))


def describe_tuning(tuning: "Tuning") -> str:
    """Formats a tuning for the terminal, ending in the command that serves its best layout."""
    from shoal.loadtest.reports import tables

    recipes, ratios = tables.heat_map(tuning)
    hottest = max(cell.goodput for cell in tuning.heat_map) or 1
    rows = [
        [ratio]
        + [
            f"{tables.cell_text(cell):>7} " + "#" * round(_BAR * cell.goodput / hottest)
            if cell
            else ""
            for cell in cells
        ]
        for ratio, cells in ratios.items()
    ]
    parts = [
        _labelled(tables.tuning_facts(tuning)),
        "Goodput in requests a second; ~ marks a quick estimate, and the rest were simulated\n"
        + table(["prefill:decode", *(f"{recipe:>7}" for recipe in recipes)], rows),
        table(*tables.candidates(tuning)),
        table(*tables.confirmations(tuning)) if tuning.confirmations else "",
        _paragraphs(f"Note: {note}" for note in tuning.notes),
        _paragraphs([tuning.advice, tuning.bottleneck.advice]),
        printable(_serve_command(tuning)) if tuning.best.goodput else "",
    ]
    return "\n\n".join(filter(None, parts))


def describe_evaluation(evaluation: "Evaluation") -> str:
    """Formats an evaluation for the terminal."""
    from shoal.loadtest.reports import quality

    parts = [printable(f"{evaluation.model} on {evaluation.where}")]
    for summary in evaluation.summaries:
        title = printable(f"{summary.recipe}, at {length(summary.tokens)}")
        parts.append(f"{title}\n{table(*quality.by_task(summary))}")
        if summary.fidelity:
            parts.append(table(*quality.fidelity_by_task(summary)))
    if evaluation.attribution:
        parts.append(table(*quality.attribution(evaluation)))
    parts += [table(*overview) for overview in quality.overviews(evaluation)]
    parts.append(_paragraphs(quality.remarks(evaluation)))
    return "\n\n".join(parts)


def _serve_command(tuning: "Tuning") -> str:
    words = ["shoal", "serve", tuning.costs.model]
    counts = {"prefill": tuning.best.prefill, "decode": tuning.best.decode}
    for name, value in (counts | tuning.values.get("settings", {})).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", ",".join(value) if isinstance(value, list) else str(value)]
    return shlex.join(words)


def _labelled(texts: Mapping[str, str]) -> str:
    width = max(map(len, texts)) + 2
    return "\n".join(_wrapped(label.ljust(width) + text, width) for label, text in texts.items())


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n".join(_wrapped(text, 2) for text in texts)


def _wrapped(text: str, indent: int) -> str:
    return textwrap.fill(
        printable(text), _WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False
    )
