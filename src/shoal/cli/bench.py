"""Start services, and measure speed, recall, caching, recovery and the simulator."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.cli import bench_speed, flags
from shoal.cli.progress import stage
from shoal.loadtest.traffic.traces import read_trace
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_text, require_writable, write_atomically

if TYPE_CHECKING:
    from shoal.loadtest.bench.figures import BenchContext
    from shoal.loadtest.bench.suite import Results

_USUAL = ("ttft", "handoff", "recall", "footprint")
_WITHOUT_A_MODEL = ("scheduler", "simulation")
_ON_TRACES = ("ratios", "autoscaling", "scaling")
_PARTS = (
    *_USUAL, "prefix", "capacity", "affinity", "streams", "link", "soak", "simulator", "stand-ins",
    "gateway", "answers", "speculation", *_ON_TRACES, *_WITHOUT_A_MODEL, *bench_speed.PARTS,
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
        help=f"run this part; may be repeated (default: {', '.join(_USUAL)}; "
        f"with --against: {', '.join(bench_speed.USUAL)})",
    )
    for flag, default, meaning in (
        ("--tokens", 4096, "prompt length, for time to first token"),
        ("--rounds", 5, "timed prompts for each recipe"),
        ("--questions", 100, "on buried facts, for each recipe"),
        ("--question-tokens", 2048, "prompt length of those questions"),
        ("--soak-s", 600, "length of the soak"),
        ("--load-s", 200, "length of each load, for simulator, stand-ins and gateway"),
        ("--seeds", 10_000, "runs of the fault simulation"),
        ("--first-seed", 1, "the first of those"),
    ):
        described = f"{meaning} (default: {default})"
        kind = flags.duration(flags.positive) if flag.endswith("-s") else flags.positive
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=described)
    parser.add_argument("--text", type=Path, metavar="FILE", help="prose to bury the facts in")
    parser.add_argument(
        "--trace", type=Path, action="append", metavar="FILE", help=f"for {', '.join(_ON_TRACES)}"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    bench_speed.add_arguments(parser)
    flags.add_settings(parser)


def run(arguments: Namespace) -> None:
    parts = set(arguments.only or (bench_speed.USUAL if arguments.against else _USUAL))
    if "handoff" in parts:
        parts.add("ttft")
    if arguments.json is not None:
        require_writable(arguments.json.parent)
    peers = bench_speed.peers_from(arguments, parts)
    rig = None if parts <= set(_WITHOUT_A_MODEL) else _rig(arguments, parts)

    from shoal.cli.bench_report import describe
    from shoal.loadtest.bench.suite import Workload, run_suite

    work = Workload(
        parts,
        arguments.rounds,
        arguments.questions,
        arguments.question_tokens,
        arguments.soak_s,
        arguments.load_s,
        range(arguments.first_seed, arguments.first_seed + arguments.seeds),
        bench_speed.sizes_from(arguments),
        peers,
    )

    def save(results: "Results") -> None:
        if arguments.json is not None:
            write_atomically(arguments.json, json.dumps(asdict(results), indent=2).encode() + b"\n")

    results = run_suite(rig, work, stage, save)
    print(describe(results))
    for figures in results.parts.values():
        if figures.problem is not None:
            raise ShoalError(figures.problem)


def _rig(arguments: Namespace, parts: set[str]) -> "BenchContext":
    settings = flags.settings_from(arguments)
    if settings.recipes is not None and "exact" not in settings.recipes:
        raise ShoalError("recipes: must include exact, which the others are measured against")
    if arguments.tokens < _FEWEST_TOKENS and {"prefix", "capacity"} & set(parts):
        raise ShoalError(f"--tokens: prefix and capacity need at least {_FEWEST_TOKENS}")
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
    context = context_of(settings, checkpoint.spec)
    bench_speed.require_room(arguments, parts, context)
    most = context - _ANSWER_ROOM
    users = {
        "tokens": {"ttft", "prefix", "streams", "link", "bandwidth"},
        "question_tokens": {"recall"},
    }
    for name, used_by in users.items():
        if used_by & set(parts) and getattr(arguments, name) > most:
            raise ShoalError(f"--{name.replace('_', '-')}: at most {most} fit in the context")
    if "answers" in parts and arguments.tokens > context - _TURNS_ROOM:
        raise ShoalError(f"--tokens: with later turns, at most {context - _TURNS_ROOM} fit")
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
