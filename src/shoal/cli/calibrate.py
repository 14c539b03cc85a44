"""Fit a model's fill maps and choose its recipes, ahead of the first `serve`."""

import math
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.cli import flags
from shoal.cli.progress import stage
from shoal.cli.table import table
from shoal.services.config.custom_recipes import new_name
from shoal.services.config.loading import listed
from shoal.services.evaluation.questions import Question
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_texts, require_writable
from shoal.services.infra.logs import tell
from shoal.services.recipes.recipe import (
    CALIBRATED_NAMES,
    EXACT,
    FAR_BEYOND,
    PRESET_NAMES,
    TEXT_PRESETS,
    Recipe,
)

if TYPE_CHECKING:
    from shoal.services.calibration.calibration import CalibrationRequest
    from shoal.services.engine.weights.checkpoint import Checkpoint
    from shoal.services.recipes.profile import Profile, TrialFidelity

_COVERED_TOKENS = {"cpu": 8192, "cuda": 32768}
_FEWEST_TOKENS = 512


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    flags.add_files(parser, "--text", "text like your prompts; by default the model writes its own")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="by default, Shoal's cache")
    parser.add_argument(
        "--max-context",
        dest="covered",
        type=_covered,
        metavar="N",
        help="tokens in the longest prompt that recipes are tried on, or `model` for its whole "
        "context (default: its context, up to 8192, or 32768 on a GPU)",
    )
    parser.add_argument(
        "--thorough", action="store_true", help="use more text and try many more recipes"
    )
    parser.add_argument(
        "--tp",
        type=flags.positive,
        metavar="N",
        help="GPUs to share the model among (default: the fewest that hold it)",
    )
    adding = parser.add_argument_group("to add to a profile, which is made first if there is none")
    adding.add_argument(
        "--recheck", action="store_true", help="try balanced again, and replace it if it fails"
    )
    adding.add_argument(
        "--add", type=_presets, action="extend", default=[], metavar="NAME,NAME",
        help=f"presets: all (those for text), or some of {', '.join(PRESET_NAMES)}",
    )  # fmt: skip
    adding.add_argument(
        "--split", type=_layers, action="extend", default=[], metavar="N,N",
        help="maps for these layers, which custom_recipes may then split or exit at",
    )  # fmt: skip
    adding.add_argument(
        "--max-kl", type=flags.above_zero, metavar="KL", help="the cheapest recipe within this"
    )
    flags.add_files(adding, "--prompts", "measure that KL on the answers to these prompts")
    adding.add_argument("--name", type=_name, help="of that recipe (default: custom)")
    parser.add_argument(
        "--controller", metavar="URL", help="for the Helm chart: send it there, if it is wanted"
    )
    flags.add_settings(parser, ["revision", "device", "dtype"])


def run(arguments: Namespace) -> None:
    for name in ("prompts", "name"):
        if getattr(arguments, name) and arguments.max_kl is None:
            raise ShoalError(f"--{name} needs --max-kl")
    if arguments.controller is None:
        _calibrate(arguments)
        return
    if arguments.out is None:
        raise ShoalError("--controller needs --out")
    from shoal.cluster.controller.client import supply_profile

    arguments.recheck = True  # if the controller has a profile to start from
    supply_profile(arguments.controller, arguments.out, partial(_calibrate, arguments))


def _calibrate(arguments: Namespace) -> None:
    started_s = time.monotonic()
    settings = flags.settings_from(arguments)
    text = read_texts(arguments.text) if arguments.text else None

    from shoal.services.calibration import notebook
    from shoal.services.calibration.ranks import CalibrationJob, calibrate_across, fewest_ranks
    from shoal.services.engine.hardware.device import open_device
    from shoal.services.engine.weights.checkpoint import open_checkpoint
    from shoal.services.recipes.profile import cached_folder, save_profile

    checkpoint = open_checkpoint(settings.model)
    folder = arguments.out or cached_folder(checkpoint)
    require_writable(folder)
    device = open_device(settings.device, settings.dtype)
    base = _base(arguments, folder, checkpoint)
    request = _request(arguments, checkpoint, base, text, _COVERED_TOKENS[device.place.type])
    job = CalibrationJob(checkpoint, request, base, folder, stage)
    profile = calibrate_across(arguments.tp or fewest_ranks(job, device), job, device)
    save_profile(profile, folder, checkpoint)
    notebook.discard(folder)

    print(_describe(profile, checkpoint.spec.layers))
    if request.recheck:
        has_passed = profile.recipes["balanced"] == base.recipes["balanced"]
        print(f"balanced {'passed its trials' if has_passed else 'failed, and was replaced'}.")
    for name in [*request.budgets, *["balanced"] * request.recheck]:
        if profile.recipes[name] == EXACT:
            print(f"Nothing cheaper was shown to meet the budget of {name}, so it is exact.")
        elif profile.recipes[name].split is None:
            print(f"No split was shown to meet the budget of {name}, so it runs every layer.")
        elif profile.recipes[name].fill_from >= (profile.trusted_tokens(name) or math.inf):
            print(f"A split pays in no prompt that {name} serves, so it runs every layer.")
    print(f"It covers prompts of {profile.covered_tokens} tokens.")
    if profile.needs_recheck:
        print("balanced has yet to be tried for flips: use --recheck, or leave it to `serve`.")
    elif "balanced" in profile.recipes and (trusted := profile.trusted_tokens("balanced")):
        print(f"balanced serves prompts of up to {trusted} tokens, and exact any longer ones.")
    print(f"Wrote {folder} in {time.monotonic() - started_s:.0f} s")


def _base(arguments: Namespace, folder: Path, checkpoint: "Checkpoint") -> "Profile":
    """Returns what is kept of the folder's profile.

    A new search keeps the recipes that were added.
    """
    from shoal.services.recipes.profile import INDEX, Profile, load_profile

    extends = arguments.add or arguments.split or arguments.max_kl or arguments.recheck
    if extends and (folder / INDEX).exists():
        return load_profile(folder, checkpoint)
    with suppress(ShoalError):
        old = load_profile(folder, checkpoint)
        added = {
            name: recipe for name, recipe in old.recipes.items() if name not in CALIBRATED_NAMES
        }
        return Profile(added, importance=old.importance)
    return Profile({})


def _request(
    arguments: Namespace,
    checkpoint: "Checkpoint",
    base: "Profile",
    text: str | None,
    default_tokens: int,
) -> "CalibrationRequest":
    """Turns the flags into what calibration is to do."""
    from shoal.services.calibration.calibration import CalibrationRequest, Effort
    from shoal.services.calibration.judging import BUDGETS
    from shoal.services.engine.tokenizer import Tokenizer

    spec, name = checkpoint.spec, arguments.name or "custom"
    recheck = arguments.recheck and "balanced" in base.recipes
    if recheck:
        default_tokens = max(
            default_tokens, base.covered_tokens or 0, base.trusted_tokens("balanced") or 0
        )
    else:
        default_tokens = base.covered_tokens or default_tokens
    tokens = arguments.covered or min(default_tokens, spec.context)
    tokens = spec.context if tokens == "model" else tokens
    if arguments.covered and not recheck and (base.covered_tokens or tokens) < tokens:
        tell("The length covered will not rise: that takes a run with nothing to add.")
    if tokens > spec.context:
        raise ShoalError(f"--max-context: {tokens} is more than the model's {spec.context} tokens")
    if (top := max(arguments.split, default=0)) >= spec.layers:
        raise ShoalError(f"--split: there is no layer {top}; the last is {spec.layers - 1}")
    budgets = {} if "exact" in base.recipes else dict(BUDGETS)
    if arguments.max_kl is not None:
        budgets[name] = replace(BUDGETS["fast"], kl=arguments.max_kl)
    prompts = {}
    if arguments.prompts:
        from shoal.loadtest.quality.prompts import own_questions

        prompts[name] = own_questions(arguments.prompts, Tokenizer(checkpoint.folder), spec.context)
        _require_fitting(prompts[name], base.covered_tokens or tokens)
    maps = [(kind, layer) for layer in arguments.split for kind in ("fused", "layerwise")]
    effort = Effort.usual(spec, max(tokens, _FEWEST_TOKENS), arguments.thorough)
    presets = [preset for preset in arguments.add if not (recheck and preset in base.recipes)]
    return CalibrationRequest(effort, budgets, presets, maps, text, prompts, recheck)


def _require_fitting(questions: Sequence[Question], covered: int) -> None:
    """Refuses prompts too short to show a loss, and warns of any too long for the recipe."""
    longest = max(len(question.prompt) for question in questions)
    if longest < _FEWEST_TOKENS:
        raise ShoalError(
            f"--prompts: the longest has {longest} tokens, and one of at least {_FEWEST_TOKENS} "
            "is needed to show what a recipe loses"
        )
    if longest > FAR_BEYOND * covered:
        tell(
            f"Prompts of over {FAR_BEYOND * covered} tokens will be served by exact, and one "
            f"here has {longest}. Calibrate with a higher --max-context to cover them."
        )


def _describe(profile: "Profile", layers: int) -> str:
    def counts(flips: "TrialFidelity | None") -> list[str]:
        if flips is None:
            return ["", "", ""]
        return [
            f"{flips.flipped_answers} of {flips.answers}",
            str(flips.close_calls),
            f"{flips.flipped_tokens} of {flips.sure_tokens}",
        ]

    rows = [
        [
            name,
            f"{profile.recipes[name].split or layers} of {layers}",
            _traits(profile.recipes[name]),
            *counts(quality.flips),
            f"{quality.kl:.3f}"
            + ("" if quality.own_kl is None else f"; {quality.own_kl:.3f} on your prompts"),
        ]
        for name, quality in profile.quality.items()
    ]
    header = "recipe", "layers", "with", "answers flipped", "close calls", "tokens flipped", "KL"
    text = table(header, rows)
    if others := [name for name, recipe in profile.recipes.items() if recipe.prunes_images]:
        text += f"\nTo measure {' and '.join(others)}, run `shoal eval --tasks video`."
    return text


def _traits(recipe: Recipe) -> str:
    traits = [str(recipe.precision)]
    if recipe.split is not None:
        traits += [f"tail {recipe.tail}", f"repair {recipe.repair_share:.0%}"]
    if recipe.decode_repair:
        traits.append("checked")
    if recipe.fill_from:
        traits.append(f"fills from {recipe.fill_from} tokens")
    if recipe.sparsity != "none":
        level = recipe.threshold if recipe.sparsity == "flashprefill" else recipe.density
        traits.append(f"{recipe.sparsity} {level}")
    if recipe.dense_layers:
        traits.append(f"{recipe.dense_layers} layers dense")
    return ", ".join(traits)


def _covered(text: str) -> int | str:
    return text if text == "model" else flags.positive(text)


def _presets(text: str) -> list[str]:
    names = list(TEXT_PRESETS) if text == "all" else listed(text)
    for name in set(names) - set(PRESET_NAMES):
        raise ArgumentTypeError(
            f"no preset is named {name!r}; choose from {', '.join(PRESET_NAMES)}"
        )
    return names


def _layers(text: str) -> list[int]:
    return [flags.positive(item) for item in listed(text)]


def _name(text: str) -> str:
    try:
        return new_name(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from error
