"""Counts the device memory that one rank of a calibration needs."""

from collections.abc import Collection

from shoal.services.calibration import corpus
from shoal.services.engine.hardware.memory import GIB
from shoal.services.engine.spec import ModelSpec
from shoal.services.recipes.fill import MapKey, map_outputs
from shoal.services.recipes.loading import fill_bytes, layer_bytes
from shoal.services.recipes.recipe import Recipe

USABLE_SHARE = 0.92  # of a GPU's free memory; the rest is for activations and for NCCL
_CACHE_BYTES = 2 * GIB


def cache_tokens(spec: ModelSpec, number_bytes: int, longest: int) -> int:
    """Returns the tokens of KV cache to allocate, given the longest prompt with its answer."""
    return max(corpus.cache_tokens(_CACHE_BYTES // (spec.token_width * number_bytes)), longest)


def calibration_bytes(
    spec: ModelSpec,
    number_bytes: int,
    device: str,
    recipes: Collection[Recipe],
    maps: Collection[MapKey],
    longest: int,
) -> int:
    """Returns the peak for a rank of this shape.

    The regression's sums are freed before the other precisions and the maps are loaded.
    """
    outputs = [map_outputs(key, spec) for key in maps]
    # Two sets of sums, and those of the map being solved in float64 too.
    sums = 4 * sum(outputs) + 8 * max(outputs, default=0) + 8 * spec.hidden * len(outputs)
    fitting = (
        layer_bytes(spec, {"full": spec.layers}, number_bytes, device) + 2 * spec.hidden * sums
    )
    precisions = dict.fromkeys([Recipe.precision, *(r.precision for r in recipes)], spec.layers)
    trying = layer_bytes(spec, precisions, number_bytes, device)
    trying += fill_bytes(spec, recipes, number_bytes, device)
    cached = (cache_tokens(spec, number_bytes, longest) + longest) * spec.token_width
    rest = number_bytes * (2 * spec.vocabulary * spec.hidden + cached)
    return max(fitting, trying) + rest + corpus.WRITERS * spec.state_bytes(spec.layers)
