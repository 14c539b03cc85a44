"""Say whether a model is supported and what fits on a kind of GPU, from its configuration alone."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from shoal.cli import flags
from shoal.cli.table import table
from shoal.loadtest.tuning.datasheets import SHEETS

if TYPE_CHECKING:
    from shoal.loadtest.tuning.memory import WorkerFit
    from shoal.services.engine.spec import ModelSpec
    from shoal.services.recipes.recipe import Recipe

_GIB = 2**30
_FEWEST_USEFUL_TOKENS = 2048


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--gpu", type=str.upper, choices=SHEETS, required=True, help="its kind")
    flags.add_settings(parser, ["revision", "max_context", "recipes", "cache_dtype"])


def run(arguments: Namespace) -> None:
    settings, gpu = flags.settings_from(arguments), arguments.gpu

    from shoal.loadtest.tuning import memory
    from shoal.loadtest.tuning.sources import only_offered
    from shoal.services.config.plan import context_of
    from shoal.services.engine.weights.checkpoint import read_spec

    spec = read_spec(settings.model)
    context, recipes = context_of(settings, spec), only_offered(_largest_recipes(spec), settings)
    prefills = memory.worker_fits(settings, spec, recipes, gpu, "prefill")
    decodes = memory.worker_fits(settings, spec, recipes, gpu, "decode")
    element = spec.weight_format.element if spec.weight_format else "16-bit"
    print(
        f"{settings.model} is supported: {spec.layers} layers, "
        f"{memory.checkpoint_bytes(spec) / 1e9:,.1f} GB of {element} weights, "
        f"and {decodes[0].setup.cache_bytes_per_token / 1024:g} KiB of cache for a token."
    )
    print(f"On {gpu}s, for a context of {context:,} tokens:\n")
    header = "worker", "GPUs", "GiB of weights on each", "tokens of cache", "fits"
    print(table(header, [_row(fit, len(recipes)) for fit in (*prefills, *decodes)]), end="\n\n")
    print(_smallest_layout(prefills, decodes))
    if list(recipes) != ["exact"]:
        ranks = memory.calibration_ranks(settings, spec, gpu)
        print(f"GPUs for calibration, once: {ranks or 'more than a node has; try --recipes exact'}")


def _largest_recipes(spec: "ModelSpec") -> dict[str, "Recipe"]:
    """Returns the usual recipes, with checked decoding, which takes room, where it can be had."""
    from shoal.loadtest.tuning.estimating import usual_recipes

    recipes = usual_recipes(spec)
    if not (spec.window or spec.recurrence):
        recipes["balanced"] = replace(recipes["balanced"], decode_repair=1)
    return recipes


def _row(fit: "WorkerFit", offered: int) -> list[object]:
    if fit.holds_a_context:
        verdict = "yes"
    else:
        is_useful = fit.tokens >= _FEWEST_USEFUL_TOKENS
        verdict = f"with --max-context {fit.tokens}" if is_useful else "no"
    if verdict != "no" and len(fit.setup.profile.recipes) < offered:
        verdict += ", leaving exact to decode workers"
    return [fit.role, fit.ranks, f"{fit.weight_bytes / _GIB:.1f}", f"{fit.tokens:,}", verdict]


def _smallest_layout(prefills: list["WorkerFit"], decodes: list["WorkerFit"]) -> str:
    prefill, decode = (
        next((fit.ranks for fit in fits if fit.holds_a_context), None)
        for fits in (prefills, decodes)
    )
    if decode is None:
        return "No worker in one node holds that context."
    colocated = f"GPUs with no split: {decode}, with --prefill 0 --decode-tp {decode}"
    if prefill is None:
        return colocated
    sizes = f"--prefill-tp {prefill} --decode-tp {decode}"
    return f"GPUs for the smallest split: {prefill + decode}, with {sizes}\n{colocated}"
