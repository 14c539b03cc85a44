"""Estimates costs from a model's shape and a GPU's data sheet. None has been checked on a GPU."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date

from shoal.loadtest.perf_sim.costs import Costs
from shoal.loadtest.tuning.datasheets import SHEETS, GpuDatasheet
from shoal.loadtest.tuning.memory import worker_fit
from shoal.services.capacity.steps import DECODE, MIXED, StepCost, kind_of
from shoal.services.config.plan import context_of, host_cache_bytes
from shoal.services.config.settings import Settings
from shoal.services.engine.parallel.sharding import part_of
from shoal.services.engine.spec import ModelSpec
from shoal.services.infra.errors import ShoalError
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.chunking import CHUNK_TOKENS
from shoal.services.scheduler.core.costs import Link
from shoal.services.scheduler.core.messages import Role
from shoal.services.workers.common.setup import WorkerSetup

# The shares of the sheet's figures that we assume.
_MATMUL_EFFICIENCY = {"full": 0.6, "int8": 0.45}
_ATTENTION_EFFICIENCY = 0.4
_MEMORY_EFFICIENCY = 0.75
_LINK_EFFICIENCY = 0.8
_PEER_EFFICIENCY = 0.6
_ALL_REDUCE_S = 15e-6  # however few its rows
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
    """Returns the costs of workers on this GPU, or raises if the model does not fit them."""
    sheet, context = SHEETS[gpu], context_of(settings, spec)
    if spec.recurrence:
        raise ShoalError("there is no estimate for recurrent layers; measure a running service")
    if settings.decode_model:
        raise ShoalError("there is no estimate for a decode_model; measure a running service")
    decode = _fitting(settings, spec, recipes, gpu, "decode")
    prefill = _fitting(settings, spec, recipes, gpu, "prefill")
    recipes, token_bytes = prefill.profile.recipes, spec.token_width * _NUMBER_BYTES
    working, cached = prefill.working_blocks("prefill"), prefill.cache_blocks("prefill")
    host_bytes = settings.prefill_tp * host_cache_bytes(settings)
    decode_steps = _step_costs(spec, settings.decode_tp, {}, sheet)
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
        steps=_step_costs(spec, settings.prefill_tp, recipes, sheet) | decode_steps,
        link=Link(_LINK_EFFICIENCY * link_gbit_s * 1e9 / 8, _ROUND_TRIPS_S),
        overhead_s=_OVERHEAD_S,
        token_bytes=token_bytes,
        seam_bytes=spec.hidden * _NUMBER_BYTES,
        decode_tokens=decode.cache_blocks("decode") * settings.block_size,
        working_tokens=working * settings.block_size,
        store_bytes=(cached - working) * settings.block_size * token_bytes + host_bytes,
    )


def _fitting(
    settings: Settings, spec: ModelSpec, recipes: Mapping[str, Recipe], gpu: str, role: Role
) -> WorkerSetup:
    fit = worker_fit(settings, spec, recipes, gpu, role)
    if not fit.holds_a_context:
        gpus = f"one {gpu}" if fit.ranks == 1 else f"{fit.ranks} {gpu}s"
        raise ShoalError(
            f"{gpus} cannot hold a {role} worker's {fit.ranks * fit.weight_bytes / 1e9:.0f} GB of "
            f"weights and a context of {fit.setup.context:,} tokens; give --gpus to search the "
            "parallelism too, or see `shoal plan`"
        )
    return fit.setup


def _step_costs(
    whole: ModelSpec, ranks: int, recipes: Mapping[str, Recipe], sheet: GpuDatasheet
) -> dict[str, StepCost]:
    """A step reads its weights once, and then does arithmetic for each row and each pair.

    With several ranks, each layer also has two all-reduces.
    """
    spec = part_of(whole, ranks)
    wait_s = 2 * _ALL_REDUCE_S if ranks > 1 else 0
    reduced_bytes = 4 * (ranks - 1) / ranks * spec.hidden * _NUMBER_BYTES
    reduce_s = reduced_bytes / (_PEER_EFFICIENCY * sheet.peer_gb_s * 1e9)
    byte_s = 1 / (_MEMORY_EFFICIENCY * sheet.memory_gb_s * 1e9)
    peaks = {"full": sheet.bf16_tflops, "int8": sheet.int8_tops}
    weight_s = {name: 2 / (_MATMUL_EFFICIENCY[name] * peak * 1e12) for name, peak in peaks.items()}
    weight_bytes = {
        "full": sum(spec.stored_bytes(_NUMBER_BYTES)) / spec.layer_parameters,
        "int8": 1,
    }
    like_fp8 = "int8" if sheet.has_fp8 else "full"
    weight_s["fp8"], weight_bytes["fp8"] = weight_s[like_fp8], weight_bytes[like_fp8]
    weight_s["fp4"], weight_bytes["fp4"] = weight_s["full"], weight_bytes["full"]  # simulated
    weights, head = spec.layer_parameters / spec.layers, spec.vocabulary * spec.hidden
    active = spec.active_parameters / spec.layers
    pair_s = 4 * spec.heads * spec.head_dim / (_ATTENTION_EFFICIENCY * sheet.bf16_tflops * 1e12)
    token_s = spec.token_width * _NUMBER_BYTES * byte_s

    def layers_cost(layers: int, precision: str, fill_s: float = 0) -> StepCost:
        read_s = weights * weight_bytes[precision] * byte_s
        row_s = layers * (active * weight_s[precision] + reduce_s) + fill_s
        return StepCost(layers * (read_s + _LAUNCH_S + wait_s), row_s, layers * pair_s)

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
