"""Finds the profile that a service needs, calibrating first if there is none."""

import os
import subprocess
import sys

from shoal.services.config.loading import without_settings
from shoal.services.config.settings import Settings
from shoal.services.engine.checkpoint import Checkpoint
from shoal.services.errors import ShoalError
from shoal.services.logs import tell
from shoal.services.recipes import profile as profiles
from shoal.services.recipes.profile import Profile, require_recipe
from shoal.services.recipes.recipe import CALIBRATED_NAMES, EXACT
from shoal.services.scheduler.tenants import AUTO


def profile_for(settings: Settings, checkpoint: Checkpoint) -> Profile:
    """Holds just the recipes that the service is to offer."""
    default = [] if settings.recipe == AUTO else [settings.recipe]
    if settings.profile is not None:
        profile = profiles.load_profile(settings.profile.expanduser(), checkpoint)
    else:
        for name in (*default, *(settings.recipes or ())):
            require_recipe(name, CALIBRATED_NAMES)
        if settings.prefill == 0 or settings.recipes == ["exact"]:
            # Every prompt will be prefilled exactly, whichever recipe it allows.
            profile = Profile(dict.fromkeys(CALIBRATED_NAMES, EXACT))
        else:
            profile = _cached_or_new(checkpoint, settings)
    for name in default:
        require_recipe(name, profile.recipes)
    return profile.only(settings.recipes or profile.recipes)


def _cached_or_new(checkpoint: Checkpoint, settings: Settings) -> Profile:
    folder = profiles.cached_folder(checkpoint)
    if not (folder / profiles.INDEX).exists():
        tell("These weights have no profile yet; calibrating, once")
        device = settings.device if settings.ray is None else "auto"  # the GPUs may be elsewhere
        # A process of its own gives back all its memory, on the GPU too, before workers start.
        command = [sys.executable, "-P", "-m", "shoal", "calibrate"]
        command += ["--dtype", settings.dtype, "--device", device, "--", checkpoint.name]
        variables = without_settings(os.environ)
        ended = subprocess.run(command, stdout=sys.stderr, env=variables, check=False)
        if ended.returncode < 0:
            raise ShoalError(f"calibration was killed by signal {-ended.returncode}")
        if ended.returncode > 0:
            raise SystemExit(ended.returncode)  # it has said why
    return profiles.load_profile(folder, checkpoint)
