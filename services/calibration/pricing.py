"""Estimates what a recipe costs, in multiplications, so that a search can rank recipes untimed."""

from bisect import bisect_left

from shoal.services.engine.spec import ModelSpec
from shoal.services.recipes.recipe import EXACT, SPARSE_GRID, Recipe

# By FlashPrefill's threshold, the share of far keys that are kept, with the cost of choosing them.
_KEPT_SHARES = {0.3: 0.1, 0.1: 0.2}
_NEAR_TOKENS = 5 * SPARSE_GRID  # always kept
_PROBE_ROWS = 64

# What checks add to a typical answer of 64 tokens. Computing key weights counts as extra steps.
_REPAIRS, _REPAIRED_ROWS, _KEY_WEIGHT_STEPS = 8, 600, 4
# A decode step waits for memory, and takes as long as the matmuls of this many prompt tokens. The
# GPU's figure is from an H100's data sheet.
_STEP_TOKENS = {"cpu": 100, "cuda": 300}
_MARGIN = 2  # 8 bits and sparsity save about half of the time that their multiplications suggest
_LENGTH_STEP = 256


def prefill_cost(recipe: Recipe, spec: ModelSpec, tokens: int) -> float:
    """Counts a prefill's multiplications, with one in 8 bits as half."""
    weight = 1 if recipe.precision == "full" else 0.5
    row, pair = weight * _row_cost(spec), _pair_cost(spec)
    visible = min(tokens, spec.window or tokens)  # to the last token
    keys = mean_visible = visible - visible**2 / (2 * tokens)
    lower = recipe.split or spec.layers
    if recipe.sparsity != "none":
        sparse_share = max(1 - recipe.dense_layers / spec.planes_below(lower), 0)
        keys -= sparse_share * (1 - _KEPT_SHARES[recipe.threshold]) * max(keys - _NEAR_TOKENS, 0)
    upper = (recipe.tail + _PROBE_ROWS) * (row + pair * visible)
    upper += recipe.repair_rows(visible) * (row + pair * mean_visible)
    attending = spec.planes / spec.layers
    scanned = spec.hidden + spec.recurrence.channels if spec.recurrence else 0
    fill = tokens * weight * spec.hidden * (attending * spec.kv_width + (1 - attending) * scanned)
    return lower * tokens * (row + pair * keys) + (spec.layers - lower) * (upper + fill)


def shortest_worth_filling(recipe: Recipe, spec: ModelSpec, device_type: str) -> int:
    """Returns the length from which a recipe saves clearly more than its checks will cost.

    Checks cost about the same whatever the prompt's length. On a shorter prompt, the whole answer
    would come later than `exact`'s.
    """
    if recipe.split is None or not recipe.decode_repair:
        return 0
    upper_layers = spec.layers - recipe.split
    # A repair reads the upper layers' weights, and then its token's step runs again.
    steps = _KEY_WEIGHT_STEPS + _REPAIRS * (1 + upper_layers / spec.layers)
    steps_cost = steps * _STEP_TOKENS[device_type] * spec.active_parameters

    def pays(tokens: int) -> bool:
        row = _row_cost(spec) + _pair_cost(spec) * tokens / 2
        checks = steps_cost + _REPAIRED_ROWS * upper_layers * row
        saved = prefill_cost(EXACT, spec, tokens) - prefill_cost(recipe, spec, tokens)
        return saved > _MARGIN * checks

    lengths = range(_LENGTH_STEP, spec.context, _LENGTH_STEP)
    return _LENGTH_STEP * (1 + bisect_left(lengths, True, key=pays))


def _row_cost(spec: ModelSpec) -> float:
    """Returns the cost of one token's matmuls in one layer."""
    return spec.active_parameters / spec.layers


def _pair_cost(spec: ModelSpec) -> float:
    """Returns the cost for one token to attend to another, averaged over the layers."""
    return 2 * spec.heads * spec.head_dim * spec.planes / spec.layers
