"""Start services, and measure speed, recall, caching, recovery and the simulator."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.cli import flags, results
from shoal.cli.progress import stage
from shoal.loadtest.bench.speed.sizes import (
    CONTESTS,
    DECODE_TOKENS,
    GROWTH,
    GROWTH_BATCH,
    SHORT_TOKENS,
    Batch,
    GoodputTraffic,
    SpeedSizes,
)
from shoal.loadtest.traffic.traces import read_trace
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_text, write_atomically

if TYPE_CHECKING:
    from shoal.loadtest.bench.figures import BenchContext
    from shoal.loadtest.bench.speed.contenders import Contender
    from shoal.loadtest.bench.suite import BenchResults

DEFAULT_WITH_PEERS = ("lengths", "decode")
_DEFAULT = ("ttft", "handoff", "recall", "footprint")
_WITHOUT_A_MODEL = ("scheduler", "simulation")
_ON_TRACES = ("ratios", "autoscaling", "scaling")
_PARTS = (
    *_DEFAULT, "prefix", "capacity", "affinity", "streams", "link", "soak", "simulator",
    "stand-ins", "gateway", "answers", "speculation", *_ON_TRACES, *_WITHOUT_A_MODEL, *CONTESTS,
    "bandwidth", "overhead", "growth", "kernels", "disk",
)  # fmt: skip
_TRACE_REQUESTS = 5000
_ANSWER_ROOM = 32
_TURNS_ROOM = 900
_FEWEST_TOKENS = 512  # for the parts that need a handoff


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        choices=_PARTS,
        action="append",
        help=f"run this part; may be repeated (default: {', '.join(_DEFAULT)}; "
        f"with --against: {', '.join(DEFAULT_WITH_PEERS)})",
    )
    _add_counts(
        parser,
        ("--tokens", 4096, "prompt length, for time to first token"),
        ("--rounds", 5, "timed prompts for each recipe"),
        ("--questions", 100, "on buried facts, for each recipe"),
        ("--question-tokens", 2048, "prompt length of those questions"),
        ("--soak-s", 600, "length of the soak"),
        ("--load-s", 200, "length of each load, for simulator, stand-ins and gateway"),
        ("--seeds", 10_000, "runs of the fault simulation"),
        ("--first-seed", 1, "the first of those"),
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="prose to bury the facts in")
    parser.add_argument(
        "--trace", type=Path, action="append", metavar="FILE", help=f"for {', '.join(_ON_TRACES)}"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    group = parser.add_argument_group("speed, and other servers")
    for flag, metavar, meaning in (
        ("--against", "NAME=URL", "an OpenAI-compatible server of this model, to take turns with"),
        ("--pause", "NAME=PID,PID", "pause these and their children outside that server's turn"),
        ("--only-in", "NAME=PART,PART", f"use that server in only these of {', '.join(CONTESTS)}"),
    ):
        help_text = f"{meaning}; may be repeated"
        group.add_argument(flag, type=_named, action="append", metavar=metavar, help=help_text)
    add_sizes(group)
    flags.add_settings(parser)


def add_sizes(parser: Any) -> None:
    """Adds the flags that `sizes_from` reads."""
    for flag, kind, default, metavar, meaning in (
        ("--lengths", _lengths, "2048,4096,7680", "N,N", "of prompts; growth takes the longest"),
        ("--batches", _batches, "1x128,1x2048,16x1024", "NxN,NxN", "streams x context, for decode"),
    ):
        help_text = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=kind, default=default, metavar=metavar, help=help_text)
    _add_counts(
        parser,
        ("--warm-up", 1, "untimed prompt tokens for each server, at least"),
        ("--goodput-in", 3000, "prompt tokens, for goodput"),
        ("--goodput-out", 100, "answer tokens, for goodput"),
        ("--goodput-requests", 20, "at each rate that is tried"),
        ("--goodput-steps", 4, "rates tried in each search"),
        ("--goodput-searches", 1, "on each server; 6 or more give a 95%% interval"),
    )


def sizes_from(arguments: Namespace) -> SpeedSizes:
    """Returns the sizes of the parts that measure speed."""
    traffic = GoodputTraffic(
        arguments.goodput_in,
        arguments.goodput_out,
        arguments.goodput_requests,
        arguments.goodput_steps,
        arguments.goodput_searches,
    )
    return SpeedSizes(arguments.lengths, arguments.batches, traffic, arguments.warm_up)


def run(arguments: Namespace) -> None:
    parts = set(arguments.only or (DEFAULT_WITH_PEERS if arguments.against else _DEFAULT))
    if "handoff" in parts:
        parts.add("ttft")
    inputs = arguments.text, arguments.config, *(arguments.trace or ())
    results.check_outputs(arguments, ["json"], inputs)
    peers = _peers(arguments, parts)
    bench = None if parts <= set(_WITHOUT_A_MODEL) else _bench_context(arguments, parts)

    from shoal.cli.bench_report import describe
    from shoal.loadtest.bench.suite import BenchPlan, run_suite

    plan = BenchPlan(
        parts,
        arguments.rounds,
        arguments.questions,
        arguments.question_tokens,
        arguments.soak_s,
        arguments.load_s,
        range(arguments.first_seed, arguments.first_seed + arguments.seeds),
        sizes_from(arguments),
        peers,
    )

    def save(so_far: "BenchResults") -> None:
        if arguments.json is not None:
            write_atomically(arguments.json, json.dumps(asdict(so_far), indent=2).encode() + b"\n")

    measured = run_suite(bench, plan, stage, save)
    print(describe(measured))
    for figures in measured.parts.values():
        if figures.problem is not None:
            raise ShoalError(figures.problem)


def _peers(arguments: Namespace, parts: Collection[str]) -> "list[Contender]":
    from shoal.loadtest.bench.speed.contenders import find_peer

    urls, pids, scopes = (_by_name(arguments, flag) for flag in ("against", "pause", "only-in"))
    peers = []
    for name, url in urls.items():
        ids = pids[name].split(",") if name in pids else []
        if not all(map(str.isdecimal, ids)):
            raise ShoalError(f"--pause: {pids[name]!r} is not a list of process ids")
        scope = scopes[name].split(",") if name in scopes else CONTESTS
        if unknown := set(scope) - set(CONTESTS):
            raise ShoalError(f"--only-in: {min(unknown)} is not one of {', '.join(CONTESTS)}")
        peers.append(find_peer(name, url, list(map(int, ids)), scope))
    if "goodput" in parts and not any("goodput" in peer.parts for peer in peers):
        raise ShoalError("--against: goodput takes its targets from a peer, so it needs one")
    return peers


def _bench_context(arguments: Namespace, parts: set[str]) -> "BenchContext":
    """Checks the flags, opens the model and calibrates it if need be."""
    settings = flags.settings_from(arguments)
    if settings.recipes is not None and "exact" not in settings.recipes:
        raise ShoalError("recipes: must include exact, which the others are measured against")
    if arguments.tokens < _FEWEST_TOKENS and {"prefix", "capacity", "disk"} & parts:
        raise ShoalError(f"--tokens: prefix, capacity and disk need at least {_FEWEST_TOKENS}")
    if "growth" in parts and max(arguments.lengths) < GROWTH:
        raise ShoalError(f"--lengths: growth needs one of at least {GROWTH}")
    if "goodput" in parts and arguments.goodput_out < 2:
        raise ShoalError("--goodput-out: a time between tokens needs at least 2")
    if parts & set(_ON_TRACES) and not arguments.trace:
        raise ShoalError(f"--trace: {', '.join(_ON_TRACES)} need at least one")
    traces = [read_trace(path, _TRACE_REQUESTS) for path in arguments.trace or ()]
    if untimed := [trace.name for trace in traces if trace.rate is None]:
        raise ShoalError(f"--trace: {untimed[0]} spans no time")
    text = None if arguments.text is None else read_text(arguments.text)
    if text is not None and not text.strip():
        raise ShoalError(f"{arguments.text} is empty")

    from shoal.cli.profiles import profile_for
    from shoal.loadtest.bench.figures import BenchContext
    from shoal.services.config.plan import context_of
    from shoal.services.engine.tokenizer import Tokenizer
    from shoal.services.engine.weights.checkpoint import open_checkpoint
    from shoal.services.evaluation.needles import split_sentences

    checkpoint = open_checkpoint(settings.model)
    _require_room(arguments, parts, context_of(settings, checkpoint.spec))
    return BenchContext(
        settings.model_copy(update={"speculative_tokens": 0}),
        checkpoint,
        profile_for(settings, checkpoint),  # now, so that the start that is timed is a warm one
        Tokenizer(checkpoint.folder),
        stage,
        arguments.tokens,
        arguments.rounds,
        split_sentences(text or ""),
        traces,
        settings.speculative_tokens,
    )


def _require_room(arguments: Namespace, parts: Collection[str], context: int) -> None:
    """Refuses a size at which some part's longest request would not fit the context."""
    for users, flag, tokens in (
        ("lengths growth", "--lengths", max(arguments.lengths) + 1),
        ("decode", "--batches", max(batch.context for batch in arguments.batches) + DECODE_TOKENS),
        ("goodput", "--goodput-in", arguments.goodput_in + arguments.goodput_out),
        ("overhead", "max_context", SHORT_TOKENS + 2),
        ("growth", "max_context", GROWTH_BATCH.context + DECODE_TOKENS),
        ("ttft prefix disk streams link bandwidth", "--tokens", arguments.tokens + _ANSWER_ROOM),
        ("answers", "--tokens", arguments.tokens + _TURNS_ROOM),
        ("recall", "--question-tokens", arguments.question_tokens + _ANSWER_ROOM),
    ):
        for part in users.split():
            if part in parts and tokens > context:
                raise ShoalError(
                    f"{flag}: {part} needs {tokens} tokens, and the context is {context}"
                )


def _add_counts(parser: Any, *counts: tuple[str, int, str]) -> None:
    for flag, default, meaning in counts:
        help_text = f"{meaning} (default: {default})"
        kind = flags.duration(flags.positive) if flag.endswith("-s") else flags.positive
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=help_text)


def _by_name(arguments: Namespace, flag: str) -> dict[str, str]:
    """Returns a repeated flag's values by server name."""
    pairs = getattr(arguments, flag.replace("-", "_")) or ()
    if len(dict(pairs)) < len(pairs):
        raise ShoalError(f"--{flag}: a name is given twice")
    if unknown := dict(pairs).keys() - dict(arguments.against or ()).keys():
        raise ShoalError(f"--{flag}: no --against is named {min(unknown)}")
    return dict(pairs)


def _named(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([\w.+-]+)=(.+)", text)):
        raise ArgumentTypeError(f"{text!r} does not start with a name and =")
    return found[1], found[2]


def _lengths(text: str) -> list[int]:
    return sorted({flags.positive(length) for length in text.split(",")})


def _batches(text: str) -> list[Batch]:
    pairs = [batch.split("x") for batch in dict.fromkeys(text.split(","))]
    if any(len(pair) != 2 for pair in pairs):
        raise ArgumentTypeError(f"{text!r} is not a list such as 1x128,16x1024")
    return [Batch(*map(flags.positive, pair)) for pair in pairs]
