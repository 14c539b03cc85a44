"""Defines the flags that choose a load, for `shoal loadtest` and `shoal tune`."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from shoal.cli import flags
from shoal.loadtest.traffic.arrivals import ARRIVALS, arriving, stretched
from shoal.loadtest.traffic.columns import UNITS_S
from shoal.loadtest.traffic.lengths import fitted, scaled
from shoal.loadtest.traffic.planned import Load
from shoal.loadtest.traffic.traces import TraceReading, read_trace
from shoal.loadtest.traffic.workloads import WORKLOADS, workload
from shoal.services.infra.errors import ShoalError

MOST_REQUESTS = 1_000_000
_MOST_SCALE = 1000


def add_arguments(parser: ArgumentParser, requests: str) -> None:
    """Adds the flags. `requests` is the help's wording of how many there are by default."""
    group = parser.add_argument_group("traffic")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--trace", type=Path, metavar="FILE", help="CSV or JSONL, perhaps gzipped")
    source.add_argument("--workload", choices=WORKLOADS, help="in place of a trace (default: chat)")
    group.add_argument("--arrivals", choices=ARRIVALS, help="default: the trace's, or poisson")
    group.add_argument("--requests", type=flags.positive, metavar="N", help=f"default: {requests}")
    group.add_argument("--seed", type=int, default=0, help="for lengths and arrivals (default: 0)")
    for flag, meaning in (
        ("--length-scale", "multiplies the lengths of prompts and answers"),
        ("--output-scale", "multiplies those of answers, in place of --length-scale"),
    ):
        group.add_argument(flag, type=flags.above_zero, metavar="X", help=meaning)
    group.add_argument(
        "--too-long",
        choices=("scale", "skip"),
        default="scale",
        help="for requests that do not fit the context (default: scale)",
    )
    group = parser.add_argument_group("for a trace that could be read in two ways")
    group.add_argument("--time-unit", choices=UNITS_S, help="of times that are numbers")
    group.add_argument("--decimal-mark", choices=(".", ","), metavar="MARK", help=". or ,")
    group.add_argument("--date-order", choices=("dmy", "mdy", "ymd"))
    group.add_argument(
        "--hash-tokens",
        type=flags.positive,
        default=512,
        metavar="N",
        help="for each hash id (default: 512)",
    )


def load_from(arguments: Namespace, of_a_workload: int, of_a_trace: int) -> Load:
    """Returns the scaled load, with its own times if it has any.

    The counts apply without --requests.
    """
    count = arguments.requests or (of_a_trace if arguments.trace else of_a_workload)
    if count > MOST_REQUESTS:
        raise ShoalError(f"the limit is {MOST_REQUESTS:,} requests, and this would be {count:,}")
    prompts = arguments.length_scale or 1
    outputs = arguments.output_scale or prompts
    if max(prompts, outputs) > _MOST_SCALE:
        raise ShoalError(f"lengths can be scaled by at most {_MOST_SCALE}")
    if arguments.trace is None:
        load = workload(arguments.workload or "chat", count, arguments.seed)
    else:
        reading = TraceReading(
            arguments.time_unit, arguments.decimal_mark, arguments.date_order, arguments.hash_tokens
        )
        load = read_trace(arguments.trace, count, reading)
    return scaled(load, prompts, outputs)


def fit(load: Load, arguments: Namespace, room: int) -> Load:
    """Fits the load to a context of `room` tokens, as --too-long says."""
    return fitted(load, room, skip=arguments.too_long == "skip")


def timed(load: Load, arguments: Namespace, rate: float | None) -> Load:
    """Gives the load this mean rate, or else its own, or else one request a second."""
    if load.rate is not None and arguments.arrivals is None:
        return stretched(load, load.rate / rate) if rate else load
    if arguments.trace is not None and arguments.arrivals is None:
        load = replace(
            load, notes=[*load.notes, "the trace spans no time, so arrivals are Poisson"]
        )
    return arriving(load, arguments.arrivals or "poisson", rate or load.rate or 1, arguments.seed)
