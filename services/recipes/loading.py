"""Loads only the layers, precisions and maps that a set of recipes use."""

import logging
from collections.abc import Collection, Iterable, Mapping

from shoal.kernels.interface import Kernels, MakeLinear
from shoal.kernels.reference.fp4 import simulated_fp4_linear
from shoal.kernels.reference.fp8 import simulated_fp8_linear
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.hardware.device import open_device
from shoal.services.engine.layers.vision_encoder import VisionEncoder
from shoal.services.engine.model import Model
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.loader import ModelLoader
from shoal.services.recipes.fill import Fill, FillMap, MapKey, map_outputs, maps_needed
from shoal.services.recipes.prefill import Prefiller
from shoal.services.recipes.recipe import Precision, Recipe, depths

logger = logging.getLogger(__name__)


def load_prefiller(
    loader: ModelLoader,
    cache: PagedCache,
    recipes: Collection[Recipe],
    maps: Mapping[MapKey, FillMap],
    loaded: Mapping[Precision, Model] | None = None,
    encoder: VisionEncoder | None = None,
) -> Prefiller:
    """Builds a prefiller for these recipes, reusing the full-depth models already `loaded`."""
    models, kernels = dict(loaded or {}), loader.device.kernels
    for precision, depth in depths(recipes, loader.spec.layers).items():
        if precision not in models:
            models[precision] = Model(loader, linear_for(precision, kernels), cache, depth)

    def fill(model: Model, kind: str, layer: int) -> Fill:
        return Fill((kind, layer), None if kind == "identity" else maps[kind, layer], model, loader)

    keys = {
        (recipe.precision, recipe.fill, layer)
        for recipe in recipes
        if recipe.split is not None and not recipe.drops
        for layer in (recipe.split, *recipe.exits)
    }
    return Prefiller(models, {key: fill(models[key[0]], *key[1:]) for key in keys}, encoder)


def layer_bytes(
    spec: ModelSpec, loaded: Mapping[Precision, int], number_bytes: int, device: str
) -> int:
    """Returns the size of the weights of so many layers in each precision.

    A GPU holds a quantised checkpoint's experts only once, as they are stored.
    """
    experts, others = spec.stored_bytes(number_bytes)
    once, converted = 0, spec.layer_parameters
    if device == "cuda" and spec.weight_format:
        once, experts, converted = experts, 0, converted - spec.expert_parameters

    def size(precision: Precision) -> int:
        if precision == "full":
            return experts + others
        return converted * _weight_bytes(precision, number_bytes, device)

    copies = sum(count * size(precision) for precision, count in loaded.items())
    return (copies + once * max(loaded.values())) // spec.layers


def fill_bytes(spec: ModelSpec, recipes: Iterable[Recipe], number_bytes: int, device: str) -> int:
    """Returns the size of the fitted maps, each in every precision that it is used in."""
    used = {(recipe.precision, key) for recipe in recipes for key in maps_needed([recipe])}
    return sum(
        spec.hidden * map_outputs(key, spec) * _weight_bytes(precision, number_bytes, device)
        for precision, key in used
    )


def _weight_bytes(precision: Precision, number_bytes: int, device: str) -> int:
    """Returns one weight's size. A simulated precision keeps its weights in the model's dtype."""
    if precision == "fp8" and device == "cuda":
        return number_bytes if is_simulated(precision, open_device(device).kernels) else 1
    return 1 if precision == "int8" else number_bytes


def is_simulated(precision: Precision, kernels: Kernels) -> bool:
    """Says whether the device lacks this precision, so that it is only imitated by rounding."""
    return precision == "fp4" or (precision == "fp8" and kernels.fp8_linear is None)


def linear_for(precision: Precision, kernels: Kernels) -> MakeLinear:
    """Returns the kernel that prepares projections in this precision."""
    if is_simulated(precision, kernels):
        logger.warning("%s is simulated on this device: as lossy, and slower than full", precision)
    return {
        "full": kernels.linear,
        "int8": kernels.int8_linear,
        "fp8": kernels.fp8_linear or simulated_fp8_linear,
        "fp4": simulated_fp4_linear,
    }[precision]
