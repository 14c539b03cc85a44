"""Send load to a running Shoal service, or to any OpenAI-compatible server, and report goodput."""

import asyncio
import math
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.cli import flags, results, traffic
from shoal.cli.progress import live_line
from shoal.loadtest.traffic.arrivals import stretched
from shoal.loadtest.traffic.planned import Load
from shoal.loadtest.units import rate as format_rate
from shoal.loadtest.units import seconds
from shoal.services.capacity.model import LatencyTargets
from shoal.services.config.yaml_file import read_mapping
from shoal.services.infra.errors import ShoalError

if TYPE_CHECKING:
    from shoal.loadtest.generator.callers import CallOptions
    from shoal.loadtest.generator.outcomes import Outcome
    from shoal.loadtest.generator.runs import LoadRun, Trial
    from shoal.loadtest.generator.servers import TargetServer

GATE_FAILED = 3
_WORKLOAD_REQUESTS = 100
_MOST_BY_DEFAULT = 100_000
_STEP_S, _FEWEST_IN_A_STEP, _MOST_IN_A_STEP = 30, 20, 20_000  # of a sweep
_SWEEP_ATTAINMENT = 0.9
_TEMPLATE_TOKENS = {False: 2, True: 64}  # that a server may add, by whether it is a chat


def add_arguments(parser: ArgumentParser) -> None:
    traffic.add_arguments(parser, f"{_WORKLOAD_REQUESTS}, or up to {_MOST_BY_DEFAULT:,} of a trace")
    group = parser.add_argument_group("pace")
    pace = group.add_mutually_exclusive_group()
    number: dict[str, Any] = {"type": flags.above_zero}
    pace.add_argument(
        "--rate", **number, metavar="R", help="requests a second (default: the trace's, or 1)"
    )
    pace.add_argument("--time-scale", **number, metavar="X", help="multiplies a trace's times")
    pace.add_argument("--concurrency", type=flags.positive, metavar="N", help="keep so many open")
    group.add_argument(
        "--sweep", action="store_true",
        help="find the highest rate within the targets, starting from --rate, in steps of "
        f"--duration-s (default: {_STEP_S})",
    )  # fmt: skip
    duration: dict[str, Any] = {"type": flags.duration(flags.above_zero)}
    group.add_argument("--duration-s", **duration, metavar="S", help="send nothing after this")
    group.add_argument(
        "--timeout-s", **duration, default=600, metavar="S", help="for a request (default: 600)"
    )

    group = parser.add_argument_group("server")
    flags.add_service(group, ["grpc_port", "http_port", "max_context"])
    group.add_argument("--url", help="of an OpenAI-compatible server, in place of Shoal's gRPC")
    group.add_argument("--chat", action="store_true", help="with --url, use the chat route")
    group.add_argument("--model", default="", help="by default, the first that the server lists")
    group.add_argument("--recipe", default="", help="by default, the service's")
    group.add_argument(
        "--allow-eos", action="store_true", help="for a server that lacks ignore_eos"
    )
    group.add_argument(
        "--keys", type=Path, metavar="FILE", help="`tenant: key` lines; others use $SHOAL_API_KEY"
    )

    group = parser.add_argument_group(f"targets and gates; one that fails exits with {GATE_FAILED}")
    flags.add_targets(group)
    group.add_argument("--min-goodput", **number, metavar="R", help="requests a second")
    group.add_argument("--min-attainment", type=flags.share, metavar="SHARE", help="such as 0.9")
    parser.add_argument("--name", help="of this run, in reports")
    results.add_outputs(parser)


def run(arguments: Namespace) -> None:
    from shoal.services.infra.http_server import allow_many_connections

    results.check_outputs(arguments, ["json", "html"], [arguments.trace, arguments.keys])
    trial = _trial(arguments)
    allow_many_connections()
    if (finished := asyncio.run(_until_signalled(trial, arguments))) is None:
        raise KeyboardInterrupt

    results.deliver(finished, arguments.json, arguments.html)
    if finished.interrupted:
        raise KeyboardInterrupt
    if not finished.summary.ok:
        raise ShoalError("no request was answered")
    if finished.sweep and finished.sweep.highest_rate is None:
        print("shoal: no rate that was tried is within the targets", file=sys.stderr)
        raise SystemExit(GATE_FAILED)
    for name in ("goodput", "attainment"):
        least, measured = getattr(arguments, f"min_{name}"), getattr(finished.summary, name)
        if least is not None and measured < least:
            print(
                f"shoal: {name} was {measured:.4g}, under --min-{name} {least:g}", file=sys.stderr
            )
            raise SystemExit(GATE_FAILED)


def _trial(arguments: Namespace) -> "Trial":
    """Turns the flags into a load test, and refuses those that conflict."""
    from shoal.loadtest.generator.callers import CallOptions
    from shoal.loadtest.generator.runs import Trial

    if arguments.chat and not arguments.url:
        raise ShoalError("--chat needs --url")
    if arguments.concurrency and arguments.arrivals:
        raise ShoalError("--concurrency sends a request as another ends, so it takes no --arrivals")
    if arguments.time_scale and not arguments.trace:
        raise ShoalError("--time-scale needs --trace; for a workload, give --rate")
    if arguments.sweep and (arguments.concurrency or arguments.time_scale):
        raise ShoalError("--sweep sets the rate, so it takes no --concurrency or --time-scale")
    if arguments.sweep and (arguments.arrivals == "ramp" or arguments.requests == 1):
        raise ShoalError("--sweep needs a steady rate, so it takes no ramp or lone request")
    options = CallOptions(
        arguments.model,
        arguments.recipe,
        arguments.chat,
        not arguments.allow_eos,
        _keys(arguments.keys),
        tls=flags.tls_from(arguments),
    )
    count = _WORKLOAD_REQUESTS
    if arguments.sweep:
        count = _MOST_IN_A_STEP
    elif arguments.duration_s:
        open_loop = math.ceil(min(arguments.duration_s * (arguments.rate or 1), 1e12))
        count = _MOST_BY_DEFAULT if arguments.concurrency else open_loop
    load = traffic.load_from(arguments, count, count if arguments.sweep else _MOST_BY_DEFAULT)
    server = _server(arguments, options)
    return Trial(
        server,
        _paced(load, arguments, server),
        replace(options, model=options.model or server.model),
        arguments.ttft_target_s,
        arguments.tbt_target_s,
        arguments.concurrency,
        arguments.duration_s,
        arguments.timeout_s,
    )


def _paced(load: Load, arguments: Namespace, server: "TargetServer") -> Load:
    """Fits the load to the server's context, and gives its requests their times."""
    if context := flags.some_settings(arguments, ["max_context"]).max_context or server.context:
        is_chat = arguments.chat or load.requests[0].turn is not None
        load = traffic.fit(load, arguments, context - _TEMPLATE_TOKENS[is_chat])
    else:
        load = replace(
            load, notes=[*load.notes, "the server's context is unknown; see --max-context"]
        )
    load = replace(load, name=arguments.name or load.name)
    if arguments.concurrency or arguments.sweep:
        return load
    load = stretched(traffic.timed(load, arguments, arguments.rate), arguments.time_scale or 1)
    until_s = arguments.duration_s or math.inf
    return load.with_requests([request for request in load.requests if request.at_s <= until_s])


def _step(
    trial: "Trial", arguments: Namespace, rate: float, targets: LatencyTargets | None
) -> "Trial":
    """Returns a sweep's load test at this rate, which takes the first of the trial's requests."""
    lasting = math.ceil(min((arguments.duration_s or _STEP_S) * rate, _MOST_IN_A_STEP))
    requests = trial.load.requests[: arguments.requests or max(lasting, _FEWEST_IN_A_STEP)]
    if len(requests) < 2:
        raise ShoalError("--sweep needs at least two requests")
    trial = replace(trial, load=traffic.timed(trial.load.with_requests(requests), arguments, rate))
    if targets is None:
        return trial
    return replace(trial, ttft_target_s=targets.ttft_s, tbt_target_s=targets.tbt_s)


def _server(arguments: Namespace, options: "CallOptions") -> "TargetServer":
    from shoal.loadtest.generator.servers import openai_server, shoal_server

    if arguments.url is not None:
        return replace(openai_server(arguments.url, options), admin_key=flags.admin_key())
    settings = flags.some_settings(arguments, ["grpc_port", "http_port"])
    # Beside an unusual gRPC port, the usual HTTP port would be some other service's.
    has_grpc, has_http = (name in settings.model_fields_set for name in ("grpc_port", "http_port"))
    if has_http and not has_grpc:
        raise ShoalError("--http-port needs --grpc-port; to send the load over HTTP, give --url")
    url = flags.http_url(arguments) if has_grpc == has_http else None
    return replace(
        shoal_server(flags.address(arguments), url, options), admin_key=flags.admin_key()
    )


def _keys(path: Path | None) -> dict[str, str]:
    """Returns each tenant's key, with the default one under the empty name."""
    given = read_mapping(path, exact_names=True) if path else {}
    for tenant, key in given.items():
        if not isinstance(key, str):
            raise ShoalError(f"{path}: the key of {tenant!r} is not text; put it in quotes")
    keys = {"": os.environ.get("SHOAL_API_KEY", ""), **given}
    return {tenant: key.strip() for tenant, key in keys.items() if key.strip()}


async def _until_signalled(trial: "Trial", arguments: Namespace) -> "LoadRun | None":
    from shoal.loadtest.generator.sweeps import sweep

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with live_line() as show:
        if not arguments.sweep:
            return await _watched(trial, stop, show)

        async def run_at(rate: float, targets: LatencyTargets | None) -> "LoadRun | None":
            step = _step(trial, arguments, rate, targets)
            return await _watched(
                step, stop, lambda text: show(f"{format_rate(rate)} a second: {text}")
            )

        given = arguments.min_attainment
        attainment = _SWEEP_ATTAINMENT if given is None else given
        return await sweep(run_at, arguments.rate or 1, attainment, stop)


async def _watched(
    trial: "Trial", stop: asyncio.Event, show: Callable[[str], None]
) -> "LoadRun | None":
    """Runs one load test, showing its progress."""
    from shoal.loadtest.generator.runs import run_load

    unfinished: list[Outcome] = []
    seen = ended = good = errors = 0

    def progress(outcomes: Sequence["Outcome"], targets: LatencyTargets) -> None:
        nonlocal unfinished, seen, ended, good, errors
        known, seen = [*unfinished, *outcomes[seen:]], len(outcomes)
        unfinished = [outcome for outcome in known if outcome.status == "unfinished"]
        ended += len(known) - len(unfinished)
        good += sum(outcome.is_good(targets) for outcome in known)
        errors += sum(bool(outcome.error) for outcome in known)
        latest = next((outcome.ttft_s for outcome in reversed(outcomes) if outcome.ttft_s), None)
        total = "" if trial.concurrency and trial.until_s else f" of {len(trial.load.requests)}"
        show(
            f"{seen}{total} sent, {len(unfinished)} open, {good} of {ended} good, "
            f"{errors} errors, first token {seconds(latest)}"
        )

    show("trying the server")
    return await run_load(trial, progress, stop)
