"""Renders self-contained HTML reports, which hold no script and fetch nothing."""

from collections.abc import Sequence
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from shoal.loadtest.generator.runs import LoadRun
from shoal.loadtest.quality.results import Evaluation
from shoal.loadtest.reports import quality, tables
from shoal.loadtest.reports.plots import COLOURS, plots
from shoal.loadtest.reports.quality_plots import quality_plots
from shoal.loadtest.tuning.results import Tuning


def page_of(record: LoadRun | Tuning | Evaluation) -> bytes:
    """Renders the report of one result, of any kind."""
    if isinstance(record, LoadRun):
        return runs_page([record], [record.name])
    return tuning_page(record) if isinstance(record, Tuning) else evaluation_page(record)


def runs_page(runs: Sequence[LoadRun], names: Sequence[str]) -> bytes:
    """Renders one load test, or several side by side."""
    return _render(
        "runs.html",
        title="Load test" if len(runs) == 1 else "Load tests compared",
        runs=list(zip(runs, names, COLOURS, strict=False)),
        figures=tables.compare(runs, names),
        cautions=tables.cautions(runs),
        plots=list(plots(runs)),
    )


def tuning_page(tuning: Tuning) -> bytes:
    return _render(
        "tuning.html",
        title=f"Tuning for {tuning.workers} workers",
        tuning=tuning,
        hottest=max(cell.goodput for cell in tuning.heat_map) or 1,
        helm_values=yaml.safe_dump(tuning.values, sort_keys=False),
    )


def evaluation_page(evaluation: Evaluation) -> bytes:
    return _render(
        "evaluation.html",
        title="Recipes against exact",
        evaluation=evaluation,
        quality=quality,
        plots=list(quality_plots(evaluation)),
    )


def _render(template: str, **values: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader("shoal.loadtest.reports", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(tables=tables, **values)
    return page.encode(errors="replace")
