"""Show the JSON of a load test, a tuning or an evaluation again, or compare several load tests."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from shoal.cli import results
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import write_atomically


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="written with --json")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a report for a browser")


def run(arguments: Namespace) -> None:
    from shoal.loadtest.generator.runs import LoadRun
    from shoal.loadtest.quality.results import Evaluation
    from shoal.loadtest.records import parse_record, read_json
    from shoal.loadtest.reports import pages, plots, tables
    from shoal.loadtest.tuning.results import Tuning

    paths: list[Path] = arguments.files
    if len(paths) > len(plots.COLOURS):
        raise ShoalError(f"at most {len(plots.COLOURS)} runs can be compared")
    results.check_outputs(arguments, ["html"], paths)
    runs = []
    for path in paths:
        content = read_json(path)
        kind = content.get("kind")
        if kind in ("tune", "eval"):
            if len(paths) > 1:
                raise ShoalError(
                    f"{path} is from `shoal {kind}`, and only load tests can be compared"
                )
            if kind == "tune":
                results.deliver(parse_record(content, Tuning, path), None, arguments.html)
            else:
                results.deliver(parse_record(content, Evaluation, path), None, arguments.html)
            return
        if kind != "loadtest":
            raise ShoalError(f"{path} is not from `shoal loadtest`, `shoal tune` or `shoal eval`")
        runs.append(parse_record(content, LoadRun, path))
    names = [load_test.name for load_test in runs]
    if len(set(names)) < len(names):
        names = [f"{name} ({path})" for name, path in zip(names, paths, strict=True)]
    if arguments.html is not None:
        write_atomically(arguments.html, pages.runs_page(runs, names))
    print("\n\n".join([*map(results.describe_run, runs), *tables.cautions(runs)]))
