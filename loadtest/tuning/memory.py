"""Says what fits on a GPU from a model's configuration alone, by the workers' own arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from shoal.loadtest.tuning.datasheets import SHEETS
from shoal.services.calibration.calibration import CalibrationRequest, Effort, needed_bytes
from shoal.services.calibration.judging import BUDGETS
from shoal.services.calibration.memory import USABLE_SHARE
from shoal.services.calibration.ranks import possible_ranks
from shoal.services.calibration.search import candidate_splits
from shoal.services.config.hardware import Node
from shoal.services.config.plan import context_of, host_cache_bytes, plan_service
from shoal.services.config.settings import Settings
from shoal.services.engine.hardware.memory import GIB
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.recipes.fill import map_outputs, maps_needed
from shoal.services.recipes.profile import Profile
from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.core.messages import Role
from shoal.services.workers.common.setup import GPU_USE, WorkerSetup

GPUS_IN_A_NODE = 8
_NUMBER_BYTES = 2
_CORES_FOR_A_RANK = 4
_PROCESS_GIB = 8  # of host memory: torch, CUDA, and a layer on its way to the GPU
_SPARE_DISK_GIB = 10
_CHART_VOLUME_GIB = 100  # its default


@dataclass(frozen=True)
class WorkerFit:
    """What each of a worker's GPUs would hold."""

    role: Role
    setup: WorkerSetup

    @property
    def ranks(self) -> int:
        return self.setup.ranks(self.role)

    @property
    def weight_bytes(self) -> int:
        return self.setup.weight_bytes(self.role)

    @property
    def tokens(self) -> int:
        """The tokens of cache that there is room for."""
        return self.setup.room_tokens(self.role)

    @property
    def holds_a_context(self) -> bool:
        return self.tokens >= self.setup.context


def worker_fit(
    settings: Settings, spec: ModelSpec, recipes: Mapping[str, Recipe], gpu: str, role: Role
) -> WorkerFit:
    """Sizes a worker as it would size itself on an empty GPU of this kind."""
    changes = {"device": "cuda", "prefill": 1, "decode": 1, "autoscale": False, "max_workers": None}
    ranks = settings.most_ranks
    plan = plan_service(
        settings.model_copy(update=changes | {"recipe": next(iter(recipes)), "recipes": None}),
        Checkpoint(settings.model, Path(), spec, frozenset(), "", {}),
        Profile(recipes),
        [Node(_CORES_FOR_A_RANK * ranks, ranks)] * 2,
    )
    return WorkerFit(role, plan.worker.within(int(GPU_USE * SHEETS[gpu].memory_gb * GIB), role))


def with_ranks(settings: Settings, prefill_tp: int, decode_tp: int) -> Settings:
    return settings.model_copy(update={"prefill_tp": prefill_tp, "decode_tp": decode_tp})


def worker_fits(
    settings: Settings, spec: ModelSpec, recipes: Mapping[str, Recipe], gpu: str, role: Role
) -> list[WorkerFit]:
    """Sizes a worker at each tensor-parallel size that the model allows in one node."""
    return [
        worker_fit(with_ranks(settings, ranks, ranks), spec, recipes, gpu, role)
        for ranks in possible_ranks(spec, GPUS_IN_A_NODE)
    ]


def calibration_ranks(settings: Settings, spec: ModelSpec, gpu: str) -> int | None:
    """Returns the fewest GPUs that hold a calibration of the served context, if a node's do."""
    request = CalibrationRequest(Effort.usual(spec, context_of(settings, spec)), BUDGETS)
    room = USABLE_SHARE * SHEETS[gpu].memory_gb * GIB
    for ranks in possible_ranks(spec, GPUS_IN_A_NODE):
        if needed_bytes(spec, ranks, _NUMBER_BYTES, "cuda", request, Profile({})) <= room:
            return ranks
    return None


def checkpoint_bytes(spec: ModelSpec) -> int:
    """Estimates the size of the weights on disk."""
    tables = (2 - spec.tied_embeddings) * spec.vocabulary * spec.hidden
    return sum(spec.stored_bytes(_NUMBER_BYTES)) + tables * _NUMBER_BYTES


def sized_values(
    values: Mapping[str, Any],
    settings: Settings,
    spec: ModelSpec,
    recipes: Mapping[str, Recipe],
    gpu: str,
) -> dict[str, Any]:
    """Adds to the chart's values the memory, disk and calibration GPUs that the model needs."""

    def maps_gib(keys: list[tuple[str, int]]) -> float:
        return sum(4 * spec.hidden * map_outputs(key, spec) for key in keys) / GIB

    def resources(ranks: int, memory_gib: float) -> dict[str, Any]:
        requests = {"cpu": _CORES_FOR_A_RANK * ranks, "memory": f"{ceil(memory_gib)}Gi"}
        return {"requests": requests | {"ephemeral-storage": f"{ceil(disk_gib)}Gi"}}

    profile_gib = maps_gib([*maps_needed(recipes.values())])
    tried_gib = maps_gib([("fused", split) for split in candidate_splits(spec)])
    # A vision tower or a layer for multi-token prediction may be in the files too.
    disk_gib = 1.1 * checkpoint_bytes(spec) / GIB + tried_gib + _SPARE_DISK_GIB
    rank_gib = _PROCESS_GIB + host_cache_bytes(settings) / GIB + 2 * profile_gib
    sized = dict(values)
    for role, ranks in settings.ranks.items():
        sized[role] = values[role] | {"resources": resources(ranks, ranks * rank_gib)}
    sized["head"] = {
        "resources": {"requests": {"memory": f"{ceil(_PROCESS_GIB + 4 * profile_gib)}Gi"}}
    }
    if disk_gib > _CHART_VOLUME_GIB:  # an upgrade that would shrink a release's volume fails
        sized["storage"] = {"size": f"{ceil(disk_gib)}Gi"}
    if count := calibration_ranks(settings, spec, gpu):
        # Saving the maps takes two more copies of them, and every rank gathers those that are kept.
        memory_gib = count * (_PROCESS_GIB + profile_gib) + 3 * tried_gib
        sized["calibration"] = {"tensorParallel": count, "resources": resources(count, memory_gib)}
    return sized
