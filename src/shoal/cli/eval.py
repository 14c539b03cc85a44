"""Measure what recipes cost in quality, against `exact` on the same prompts."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.cli import flags, results
from shoal.cli.progress import stage
from shoal.services.config.loading import listed
from shoal.services.engine.spec import ModelSpec
from shoal.services.evaluation.questions import ANSWER_TOKENS, MEASURED_ON, TASKS
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_texts
from shoal.services.infra.logs import tell
from shoal.services.recipes.recipe import TEXT_PRESETS

if TYPE_CHECKING:
    from shoal.services.engine.tokenizer import Tokenizer
    from shoal.services.evaluation.suite import Suite

_GATE_FAILED = 3  # the exit status
_USUAL_TOKENS, _FEWEST_TOKENS = 2048, 512
_MOST_QUESTIONS = 10_000
_LONGEST_ANSWER_TOKENS = 160
_LOCAL_SETTINGS = ("profile", "device", "dtype", "cache_dtype")


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "--recipes", dest="compared", type=listed, metavar="NAME,NAME",
        help="to compare with exact; `presets` stands for all those for text (default: those "
        "that `serve` would offer, or against a service balanced,fast)",
    )  # fmt: skip
    asked = parser.add_argument_group("what is asked")
    asked.add_argument(
        "--tasks", type=_tasks, metavar="NAME,NAME",
        help=f"of {', '.join(TASKS)} (default: all but video, or with --prompts just own)",
    )  # fmt: skip
    asked.add_argument(
        "--tokens",
        type=_lengths,
        metavar="N,N",
        help=f"prompts' lengths (default: {_USUAL_TOKENS})",
    )
    asked.add_argument(
        "--questions", type=flags.positive, default=50, metavar="N",
        help="at each length, on needles and on everyday; other tasks keep in proportion "
        "(default: 50)",
    )  # fmt: skip
    asked.add_argument("--seed", type=int, default=0, metavar="N")
    flags.add_files(asked, "--prompts", "your own: JSONL, a JSON array, or one to a text file")
    flags.add_files(asked, "--text", "prose to continue and to bury needles in")
    flags.add_files(asked, "--code", "code to continue")
    asked.add_argument("--squad", type=Path, metavar="FILE", help="questions, for the task qa")
    parser.add_argument(
        "--attribute", action="store_true", help="also find the layers' keys and values at fault"
    )
    parser.add_argument(
        "--no-floor", action="store_true",
        help="do not load the model in a second number type, to measure what rounding alone flips",
    )  # fmt: skip
    parser.add_argument(
        "--fail-above", type=_limits, action="extend", default=[],
        metavar="flips=PERCENT,kl=X,loss=POINTS",
        help=f"exit with {_GATE_FAILED} if any recipe is over; flips is the percentage of answers "
        "that have one, and a bare number is a KL",
    )  # fmt: skip
    results.add_outputs(parser)
    flags.add_settings(parser.add_argument_group("in this process"), _LOCAL_SETTINGS)
    remote = parser.add_argument_group("against a running service")
    remote.add_argument(
        "--service", action="store_true", help="ask it; --host and --grpc-port imply this"
    )
    flags.add_service(remote, ["grpc_port"])


def run(arguments: Namespace) -> None:
    settings, tasks = flags.settings_from(arguments, http_port=0), _chosen_tasks(arguments)
    is_remote = arguments.service or arguments.host or arguments.grpc_port
    for name in (*_LOCAL_SETTINGS, "attribute") if is_remote else ():
        if getattr(arguments, name):
            raise ShoalError(f"--{name.replace('_', '-')} cannot be used against a service")
    if is_remote and "video" in tasks:
        raise ShoalError("--tasks: video cannot be used against a service")
    if settings.decode_model and not is_remote:
        raise ShoalError("decode_model: eval measures only recipes; `shoal slim` measures that")
    if settings.cache_dtype == "fp8" and not is_remote:
        raise ShoalError("cache_dtype: eval measures only recipes; scripts/check-gpu measures fp8")
    inputs = [*(arguments.prompts or ()), *(arguments.text or ()), *(arguments.code or ())]
    results.check_outputs(arguments, ["json", "html"], [*inputs, arguments.squad, arguments.config])
    compared = _compared(arguments.compared or settings.recipes)

    from shoal.cli.profiles import profile_for
    from shoal.client import Client
    from shoal.loadtest.quality.gate import breaches
    from shoal.loadtest.quality.local import evaluate_here
    from shoal.loadtest.quality.runs import EvaluationRun
    from shoal.services.engine.hardware.device import open_device
    from shoal.services.engine.tokenizer import Tokenizer
    from shoal.services.engine.weights.checkpoint import find_tokenizer, open_checkpoint, read_spec

    spec, tokenizer = read_spec(settings.model), Tokenizer(find_tokenizer(settings.model))
    documents = _build_suite(arguments, tasks, tokenizer, spec).documents(tokenizer)
    evaluating = EvaluationRun(settings.model, tokenizer, documents, arguments.seed, stage)
    if is_remote:
        address = flags.address(arguments)
        with Client(address, tls=flags.tls_from(arguments)) as client:
            evaluation = evaluating.at_service(client, address, compared or ["balanced", "fast"])
    else:
        served = {"prefill": 1, "recipes": compared} | ({"recipe": compared[0]} if compared else {})
        checkpoint = open_checkpoint(settings.model)
        profile = profile_for(settings.model_copy(update=served), checkpoint)
        if profile.recipes.keys() <= {"exact"}:
            raise ShoalError("the profile has no recipe to compare with exact")
        device = open_device(settings.device, settings.dtype)
        evaluation = evaluate_here(
            evaluating,
            checkpoint,
            profile,
            device,
            attributes=arguments.attribute,
            has_floor=not arguments.no_floor,
        )

    results.deliver(evaluation, arguments.json, arguments.html)
    if evaluating.stopped_by is not None:
        raise evaluating.stopped_by
    if found := list(breaches(evaluation.summaries, arguments.fail_above)):
        tell("\n".join(f"shoal: {breach}" for breach in found))
        raise SystemExit(_GATE_FAILED)


def _compared(names: Sequence[str] | None) -> list[str] | None:
    """Returns the recipes to compare with `exact`, with `presets` expanded."""
    if names is None:
        return None
    expanded = (
        recipe for name in names for recipe in (TEXT_PRESETS if name == "presets" else [name])
    )
    if not (others := [name for name in dict.fromkeys(expanded) if name != "exact"]):
        raise ShoalError("--recipes: name one to compare with exact")
    return others


def _chosen_tasks(arguments: Namespace) -> list[str]:
    """Returns the tasks to run, and refuses flags that do not go with them."""
    sources = {"qa": "squad", "own": "prompts"}
    possible = [task for task in TASKS if task not in sources or getattr(arguments, sources[task])]
    usual = [task for task in possible if task != "video"]
    only_prompts = arguments.prompts and not (arguments.squad or arguments.tokens)
    tasks: list[str] = arguments.tasks or (["own"] if only_prompts else usual)
    if "video" in tasks and (len(set(tasks)) > 1 or arguments.attribute):
        raise ShoalError("--tasks: video goes with no other task, and not with --attribute")
    for task in set(tasks) - set(possible):
        raise ShoalError(f"the task {task} needs --{sources[task]}")
    for task, flag in sources.items():
        if getattr(arguments, flag) and task not in tasks:
            raise ShoalError(f"--{flag} needs {task} among the --tasks")
    for measure, _ in arguments.fail_above:
        if not set(needed := MEASURED_ON[measure]).intersection(tasks):
            raise ShoalError(f"--fail-above {measure} needs one of {', '.join(needed)}")
    if arguments.questions > _MOST_QUESTIONS:
        raise ShoalError(f"--questions: at most {_MOST_QUESTIONS:,} can be asked")
    return tasks


def _build_suite(
    arguments: Namespace, tasks: list[str], tokenizer: "Tokenizer", spec: ModelSpec
) -> "Suite":
    from shoal.loadtest.quality.prompts import own_questions
    from shoal.services.evaluation.clips import clip
    from shoal.services.evaluation.files import read_squad
    from shoal.services.evaluation.sources import library_code, library_prose
    from shoal.services.evaluation.suite import Suite

    context, clips = spec.context, None
    if "video" in tasks:
        if spec.vision is None:
            raise ShoalError("--tasks: video needs a model that reads images")
        if find_spec("num2words") is None:
            raise ShoalError("--tasks: video needs shoal[media]")
        clips = partial(clip, tokenizer, spec)
    if not tokenizer.has_chat_template:
        if "chat" in (arguments.tasks or ()):
            raise ShoalError("--tasks: chat needs a chat template, and this model has none")
        tasks = [task for task in tasks if task != "chat"]
    room = context - _LONGEST_ANSWER_TOKENS
    lengths = arguments.tokens or [min(_USUAL_TOKENS, room)]
    if max(lengths) > room:
        raise ShoalError(f"--tokens: at most {room} leave room to answer in this model's context")
    prose = read_texts(arguments.text) if arguments.text else library_prose()
    size = len(tokenizer.encode(prose)) if "prose" in tasks and not arguments.text else context
    if max(lengths) + ANSWER_TOKENS > size:
        raise ShoalError(f"the built-in prose has only {size} tokens; give more with --text")
    return Suite(
        tasks,
        lengths,
        arguments.questions,
        arguments.seed,
        prose,
        read_texts(arguments.code) if arguments.code else library_code(),
        read_squad(arguments.squad) if arguments.squad else (),
        own_questions(arguments.prompts or (), tokenizer, context),
        clips,
    )


def _tasks(text: str) -> list[str]:
    for name in set(listed(text)) - set(TASKS):
        raise ArgumentTypeError(f"no task is named {name!r}; choose from {', '.join(TASKS)}")
    return listed(text)


def _lengths(text: str) -> list[int]:
    lengths = sorted({flags.positive(item) for item in listed(text)})
    if lengths[0] < _FEWEST_TOKENS:
        raise ArgumentTypeError(f"{lengths[0]} is less than {_FEWEST_TOKENS}")
    return lengths


def _limits(text: str) -> list[tuple[str, float]]:
    pairs = [item.rpartition("=")[::2] for item in listed(text)]
    if any(measure not in ("", *MEASURED_ON) for measure, _ in pairs):
        raise ArgumentTypeError(f"{text!r} is not like flips=1, kl=0.03 or loss=1")
    return [
        (name or "kl", flags.not_negative(limit.removesuffix("%") if name == "flips" else limit))
        for name, limit in pairs
    ]
