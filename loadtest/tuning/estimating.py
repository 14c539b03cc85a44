"""Estimates costs from a model's shape and a GPU's data sheet. None has been checked on a GPU."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date

from shoal.loadtest.perf_sim.costs import Costs
from shoal.loadtest.tuning.datasheets import SHEETS, GpuDatasheet
from shoal.services.capacity.steps import DECODE, MIXED, StepCost, kind_of
from shoal.services.config.plan import context_of, host_cache_bytes
from shoal.services.config.settings import Settings
from shoal.services.engine.spec import ModelSpec
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.chunking import CHUNK_TOKENS
from shoal.services.scheduler.core.costs import Link
from shoal.services.workers.common.setup import GPU_USE, working_part

# The shares of the sheet's figures that we assume.
_MATMUL_EFFICIENCY = {"full": 0.6, "int8": 0.45}
_ATTENTION_EFFICIENCY = 0.4
_MEMORY_EFFICIENCY = 0.75
_LINK_EFFICIENCY = 0.8
_LAUNCH_S = 100e-6  # to launch one layer's kernels
_ROUND_TRIPS_S = 0.002
_OVERHEAD_S = 0.005
_NUMBER_BYTES = 2


def usual_recipes(spec: ModelSpec) -> dict[str, Recipe]:
    """Returns recipes like those that calibration chooses for the smallest model that we test."""
    base = Recipe(1, "int8", tail=128, repair_share=0.1, repair_min=128)
    splits = {"balanced": 0.6, "fast": 1 / 3}
    return {"exact": EXACT} | {
        name: replace(base, split=max(round(share * spec.layers), 1))
        for name, share in splits.items()
    }


def estimate_costs(
    settings: Settings,
    spec: ModelSpec,
    recipes: Mapping[str, Recipe],
    quality: Mapping[str, str],
    gpu: str,
    link_gbit_s: float,
) -> Costs:
    """Returns the costs of one worker on this GPU, or raises if the model does not fit."""
    sheet, context = SHEETS[gpu], context_of(settings, spec)
    if spec.recurrence:
        raise ShoalError("there is no estimate for recurrent layers; measure a running service")
    if settings.most_ranks > 1 or settings.decode_model:
        raise ShoalError("there is no estimate for prefill_tp, decode_tp or a decode_model")
    token_bytes = spec.token_width * _NUMBER_BYTES
    weight_bytes = (spec.layer_parameters + 2 * spec.vocabulary * spec.hidden) * _NUMBER_BYTES
    cache_bytes = GPU_USE * sheet.memory_gb * 2**30 - weight_bytes
    if cache_bytes < context * token_bytes:
        raise ShoalError(
            f"one {gpu} cannot hold {weight_bytes / 1e9:.0f} GB of weights and a context of "
            f"{context:,} tokens; try a lower --max-context or a larger GPU"
        )
    cache_bytes = max(
        min(cache_bytes, (settings.cache_gib or 2**20) * 2**30), context * token_bytes
    )
    tokens = int(cache_bytes // token_bytes)
    working = working_part(tokens, context)
    return Costs(
        source="estimated",
        model=settings.model,
        hardware=f"{gpu}, {link_gbit_s:g} Gbit/s links",
        device="cuda",
        threads=1,
        date=date.today().isoformat(),
        context=context,
        layers=spec.layers,
        chunk_tokens=CHUNK_TOKENS["cuda"],
        recipes=dict(recipes),
        quality=dict(quality),
        steps=_step_costs(spec, recipes, sheet),
        link=Link(_LINK_EFFICIENCY * link_gbit_s * 1e9 / 8, _ROUND_TRIPS_S),
        overhead_s=_OVERHEAD_S,
        token_bytes=token_bytes,
        seam_bytes=spec.hidden * _NUMBER_BYTES,
        decode_tokens=tokens,
        working_tokens=working,
        store_bytes=int((tokens - working) * token_bytes + host_cache_bytes(settings, "cuda")),
    )


def _step_costs(
    spec: ModelSpec, recipes: Mapping[str, Recipe], sheet: GpuDatasheet
) -> dict[str, StepCost]:
    """A step reads its weights once, and then does arithmetic for each row and each pair."""
    byte_s = 1 / (_MEMORY_EFFICIENCY * sheet.memory_gb_s * 1e9)
    peaks = {"full": sheet.bf16_tflops, "int8": sheet.int8_tops}
    weight_s = {name: 2 / (_MATMUL_EFFICIENCY[name] * peak * 1e12) for name, peak in peaks.items()}
    weight_bytes = {"full": _NUMBER_BYTES, "int8": 1}
    like_fp8 = "int8" if sheet.has_fp8 else "full"
    weight_s["fp8"], weight_bytes["fp8"] = weight_s[like_fp8], weight_bytes[like_fp8]
    weight_s["fp4"], weight_bytes["fp4"] = weight_s["full"], weight_bytes["full"]  # simulated
    weights, head = spec.layer_parameters / spec.layers, spec.vocabulary * spec.hidden
    active = spec.active_parameters / spec.layers
    pair_s = 4 * spec.heads * spec.head_dim / (_ATTENTION_EFFICIENCY * sheet.bf16_tflops * 1e12)
    token_s = spec.token_width * _NUMBER_BYTES * byte_s

    def layers_cost(layers: int, precision: str, fill_s: float = 0) -> StepCost:
        read_s = weights * weight_bytes[precision] * byte_s
        row_s = layers * active * weight_s[precision] + fill_s
        return StepCost(layers * (read_s + _LAUNCH_S), row_s, layers * pair_s)

    all_layers = layers_cost(spec.layers, "full")
    fixed_s = all_layers.fixed_s + head * _NUMBER_BYTES * byte_s
    stream_s = all_layers.row_s + head * weight_s["full"]
    steps = {
        DECODE: StepCost(fixed_s, 0, 0, stream_s, token_s),
        MIXED: StepCost(fixed_s, all_layers.row_s, all_layers.pair_s, stream_s, token_s),
    }
    for recipe in recipes.values():
        lower = recipe.split or spec.layers
        upper = layers_cost(spec.layers - lower, recipe.precision)
        fill_s = (spec.layers - lower) * spec.kv_width * spec.hidden * weight_s[recipe.precision]
        steps[kind_of("chunk", recipe)] = layers_cost(lower, recipe.precision, fill_s)
        steps[kind_of("restore", recipe)] = StepCost(lower * _LAUNCH_S, 2 * token_s + fill_s)
        steps[kind_of("deepen", recipe)] = upper
        probe_s = 2 * upper.fixed_s + (
            layers_cost(lower, recipe.precision).fixed_s if recipe.split else 0
        )
        steps[kind_of("finish", recipe)] = StepCost(probe_s, upper.row_s, upper.pair_s)
    return steps
