"""Gets costs from a file, the cache, a new measurement or a data sheet."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from shoal import __version__
from shoal.loadtest.perf_sim.costs import Costs
from shoal.loadtest.records import read_record, write_record
from shoal.loadtest.tuning.estimating import estimate_costs, usual_recipes
from shoal.loadtest.tuning.probe import measure_costs, on_local_gpu, probe_settings
from shoal.services.config.settings import Settings
from shoal.services.config.tenancy import most_exact_first
from shoal.services.engine.hardware.cpu import native_kernels, processor_name
from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.checkpoint import Checkpoint, open_checkpoint, read_spec
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import cache_folder, require_writable
from shoal.services.infra.stages import Stage
from shoal.services.recipes.profile import Profile, Quality, load_profile
from shoal.services.recipes.recipe import Recipe

# The settings that change what is measured.
_MEASURED_SETTINGS = {
    "model", "device", "dtype", "transport", "ray", "max_context", "cache_gib", "host_cache_gib",
    "threads", "block_size", "chunk_tokens", "max_link_mb_s", "prefill_tp", "decode_tp",
}  # fmt: skip


def measured(
    settings: Settings,
    checkpoint: Checkpoint,
    profile: Profile,
    stage: Stage,
    path: Path | None = None,
    remeasure: bool = False,
) -> Costs:
    """Returns stored costs, or measures and stores them. With no path they go in the cache."""
    path = path or _cached_path(settings, checkpoint, profile)
    if path.exists() and not remeasure:
        return read_record(path, Costs)
    require_writable(path.parent)
    costs = measure_costs(settings, checkpoint, *_describe(profile), stage)
    write_record(path, costs)
    return costs


@dataclass(frozen=True)
class Estimator:
    """Estimates one model's costs on one kind of GPU."""

    spec: ModelSpec
    recipes: Mapping[str, Recipe]
    quality: Mapping[str, str]
    gpu: str
    link_gbit_s: float

    @classmethod
    def of(cls, settings: Settings, gpu: str, link_gbit_s: float) -> "Estimator":
        """Reads the model's shape. Its weights are needed only to check a profile."""
        spec = read_spec(settings.model)
        recipes = usual_recipes(spec)
        assumed = "has an assumed split, and unknown quality"
        quality = {name: assumed for name in recipes if name != "exact"}
        if settings.profile is not None:
            checkpoint = open_checkpoint(settings.model)
            recipes, quality = _describe(load_profile(settings.profile.expanduser(), checkpoint))
        return cls(spec, only_offered(recipes, settings), quality, gpu, link_gbit_s)

    def costs(self, settings: Settings) -> Costs:
        parts = self.spec, self.recipes, self.quality, self.gpu, self.link_gbit_s
        return estimate_costs(settings, *parts)


def only_offered(recipes: Mapping[str, Recipe], settings: Settings) -> dict[str, Recipe]:
    """Returns those of the recipes that the settings offer, all of which must be among them."""
    for name in settings.recipes or ():
        if name not in recipes:
            raise ShoalError(f"recipes: no costs for {name!r}; there are {', '.join(recipes)}")
    return {name: one for name, one in recipes.items() if name in (settings.recipes or recipes)}


def _describe(profile: Profile) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Returns the profile's recipes, most exact first, and what each gives up, in words."""
    quality = {name: _in_words(q) for name, q in profile.quality.items() if name != "exact"}
    return {name: profile.recipes[name] for name in most_exact_first(profile)}, quality


def _in_words(quality: Quality) -> str:
    if flips := quality.flips:
        return f"flipped {flips.flipped_answers} of {flips.answers} answers in calibration"
    return f"had a KL of {quality.kl:.3f} in calibration"


def _cached_path(settings: Settings, checkpoint: Checkpoint, profile: Profile) -> Path:
    """Returns a path that is named after everything that the costs depend on."""
    kernels = torch.cuda.get_device_name() if on_local_gpu(settings) else native_kernels().name
    hardware = probe_settings(settings).model_dump(mode="json", include=_MEASURED_SETTINGS)
    narrow = settings.decode_model and open_checkpoint(settings.decode_model).fingerprint
    software = __version__, torch.__version__, checkpoint.fingerprint, narrow, profile.digest()
    described = json.dumps([processor_name(), kernels, hardware, software]).encode()
    return cache_folder() / "costs" / f"{hashlib.sha256(described).hexdigest()[:16]}.json"
