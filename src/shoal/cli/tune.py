"""Find the best numbers of prefill and decode workers, recipe and chunk size for some traffic."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from shoal.cli import flags, results, traffic
from shoal.cli.progress import stage
from shoal.loadtest.tuning.datasheets import LINK_GBIT_S, SHEETS
from shoal.services.config.settings import MOST_WORKERS, Settings
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import write_atomically
from shoal.services.scheduler.core.tenants import AUTO

if TYPE_CHECKING:
    from shoal.loadtest.perf_sim.costs import Costs
    from shoal.loadtest.tuning.capacity import CapacityGauge
    from shoal.loadtest.tuning.results import Tuning
    from shoal.loadtest.tuning.search import Budget

_WORKLOAD_REQUESTS = 2000
_TRACE_REQUESTS = 5000
_SETTINGS = (
    "recipes", "profile", "device", "dtype", "transport", "ray", "max_context", "cache_gib",
    "host_cache_gib", "deepen_after_hits", "threads", "block_size", "chunk_tokens", "max_batch",
    "max_requests", "short_prompt_tokens", "handoff", "max_link_mb_s", "request_timeout_s",
    "prefill_tp", "decode_tp", "decode_model",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--workers", type=flags.positive, metavar="N", help="find the most goodput")
    goal.add_argument("--rate", type=flags.above_zero, metavar="R", help="find the fewest workers")
    goal.add_argument(
        "--gpus",
        type=flags.positive,
        metavar="N",
        help="with --hardware: find the most goodput, and the GPUs for each worker",
    )
    flags.add_targets(parser)
    parser.add_argument(
        "--attainment",
        type=flags.share,
        default=0.9,
        metavar="SHARE",
        help="of requests that must meet both targets (default: 0.9)",
    )
    parser.add_argument(
        "--confirm-s",
        type=flags.duration(flags.not_negative),
        default=90,
        metavar="S",
        help="of real load on each finalist that fits; 0 for none (default: 90)",
    )
    results.add_outputs(parser)
    parser.add_argument("--values", type=Path, metavar="FILE", help="and the values for Helm")
    traffic.add_arguments(
        parser, f"{_WORKLOAD_REQUESTS:,}, or up to {_TRACE_REQUESTS:,} of a trace"
    )
    group = parser.add_argument_group("costs; by default, measured once and cached")
    group.add_argument("--measure", action="store_true", help="measure them again")
    group.add_argument(
        "--costs", type=Path, metavar="FILE", help="keep them here, not in the cache"
    )
    group.add_argument(
        "--hardware", type=str.upper, choices=SHEETS, help="estimate them for this GPU"
    )
    group.add_argument(
        "--link-gbit-s",
        type=flags.above_zero,
        metavar="N",
        help=f"with --hardware (default: {LINK_GBIT_S})",
    )
    flags.add_settings(parser.add_argument_group("the service's settings"), _SETTINGS)


def run(arguments: Namespace) -> None:
    for name in ("workers", "gpus"):
        if (getattr(arguments, name) or 0) > MOST_WORKERS:
            raise ShoalError(f"--{name}: the limit is {MOST_WORKERS}")
    if arguments.gpus and not arguments.hardware:
        raise ShoalError("--gpus needs --hardware; to measure, give --workers and their sizes")
    if arguments.hardware and (arguments.measure or arguments.costs):
        raise ShoalError("--hardware estimates the costs, so it takes no --measure or --costs")
    if arguments.link_gbit_s and not arguments.hardware:
        raise ShoalError(
            "--link-gbit-s needs --hardware; to slow a real link, give --max-link-mb-s"
        )
    inputs = arguments.trace, arguments.config
    results.check_outputs(arguments, ["costs", "json", "html", "values"], inputs)
    settings = _settings(arguments)
    load = traffic.load_from(arguments, _WORKLOAD_REQUESTS, _TRACE_REQUESTS)

    from shoal.loadtest.tuning import memory, parallelism
    from shoal.loadtest.tuning.capacity import gauge_for
    from shoal.loadtest.tuning.sources import Estimator, only_offered

    estimator, options = None, [settings]
    if arguments.hardware:
        estimator = Estimator.of(settings, arguments.hardware, arguments.link_gbit_s or LINK_GBIT_S)
        if arguments.gpus:
            options = parallelism.fitting_settings(settings, estimator, arguments.gpus)
        settings, costs = options[0], estimator.costs(options[0])
    else:
        costs = _measured_costs(arguments, settings)
        costs = replace(costs, recipes=only_offered(costs.recipes, settings))
    load = traffic.fit(load, arguments, min(costs.context, settings.max_context or costs.context))
    if len(load.requests) < 2:
        raise ShoalError("tuning needs at least two requests")
    gauge, notes = gauge_for(
        costs, settings, traffic.timed(load, arguments, None), arguments.attainment
    )
    allowed = _allowed(arguments, list(estimator.recipes if estimator else costs.recipes))
    contenders = [(gauge, arguments.workers)]
    if estimator and arguments.gpus:
        contenders = parallelism.finalists(gauge, options, estimator, arguments.gpus, allowed)
    gauge, tuning = _best(contenders, allowed, arguments.rate, notes)
    if estimator:
        parts = gauge.conditions.settings, estimator.spec, estimator.recipes, estimator.gpu
        tuning = replace(tuning, values=memory.sized_values(tuning.values, *parts))
    try:
        if arguments.confirm_s and costs.source == "measured" and tuning.best.goodput:
            tuning = _confirmed(tuning, gauge, arguments.confirm_s)
    finally:  # a failure or Ctrl-C now loses only the confirmation
        try:
            if arguments.values is not None and tuning.best.goodput:
                values = yaml.safe_dump(tuning.values, sort_keys=False)
                write_atomically(arguments.values, values.encode())
        finally:
            results.deliver(tuning, arguments.json, arguments.html)
    if not tuning.best.goodput:
        raise ShoalError("no layout meets the targets")


def _best(
    contenders: Sequence[tuple["CapacityGauge", "int | Budget"]],
    allowed: list[str],
    rate: float | None,
    notes: list[str],
) -> tuple["CapacityGauge", "Tuning"]:
    """Searches each contender's layouts, and returns the one with the most goodput."""
    from shoal.loadtest.tuning import search
    from shoal.loadtest.tuning.results import conclude

    total = sum(search.most_searches(gauge, allowed, rate is not None) for gauge, _ in contenders)
    tunings = {}
    with (
        stage(f"Running {total} searches", total) as advance,
        search.on_every_core(advance) as each,
    ):
        for gauge, budget in contenders:
            usable = [name for name in allowed if name in gauge.conditions.costs.recipes]
            if rate is None:
                found = search.survey(gauge, budget, each, allowed=usable)
            else:
                known = search.fewest_workers(gauge, rate, each, usable)
                found = search.survey(gauge, known.workers, each, rate, known, usable)
            tunings[gauge] = conclude(gauge, found, rate, notes)
        advance(total)  # some may have proved needless
    return max(tunings.items(), key=lambda entry: entry[1].best.goodput)


def _settings(arguments: Namespace) -> Settings:
    """Loads the settings.

    On this machine's CPU, a worker is measured with the threads that it would have.
    """
    settings = flags.settings_from(arguments, recipe=AUTO)  # the search chooses it
    if arguments.hardware or _has_costs(arguments):
        return settings

    from shoal.loadtest.tuning.probe import own_threads

    threads = own_threads(settings, max(arguments.workers or 2, 2))
    return flags.settings_from(arguments, recipe=AUTO, threads=threads)


def _allowed(arguments: Namespace, offered: list[str]) -> list[str]:
    """Returns the recipes that may be advised: `exact` and the default, unless others are named."""
    if arguments.recipes:
        return offered
    try:
        default = flags.settings_from(arguments).recipe
    except ShoalError:  # the settings offer only other recipes, and so ask for them
        return offered
    faithful = ("exact", Settings.model_fields["recipe"].default if default == AUTO else default)
    return [name for name in offered if name in faithful] or offered[:1]


def _has_costs(arguments: Namespace) -> bool:
    return arguments.costs is not None and arguments.costs.exists() and not arguments.measure


def _measured_costs(arguments: Namespace, settings: Settings) -> "Costs":
    """Returns the workers' costs: from --costs, from the cache, or measured now."""
    from shoal.loadtest.perf_sim.costs import Costs
    from shoal.loadtest.records import read_record

    if _has_costs(arguments):
        costs = read_record(arguments.costs, Costs)
        if costs.model != settings.model:
            raise ShoalError(f"{arguments.costs} is for {costs.model!r}, not {settings.model!r}")
        return costs

    from shoal.cli.profiles import profile_for
    from shoal.loadtest.tuning import sources
    from shoal.loadtest.tuning.probe import probe_settings
    from shoal.services.config.plan import context_of
    from shoal.services.engine.weights.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(settings.model)
    context_of(settings, checkpoint.spec)
    profile = profile_for(probe_settings(settings), checkpoint)
    return sources.measured(
        settings, checkpoint, profile, stage, arguments.costs, arguments.measure
    )


def _confirmed(tuning: "Tuning", gauge: "CapacityGauge", span_s: float) -> "Tuning":
    from shoal.cluster.room import hardware_at_hand
    from shoal.loadtest.tuning.confirming import confirm_finalists

    nodes = hardware_at_hand(gauge.conditions.settings.ray)
    return confirm_finalists(tuning, gauge, nodes, span_s, stage)
