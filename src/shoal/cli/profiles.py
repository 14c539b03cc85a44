"""Finds the profile that a service needs, calibrating first for whatever it lacks."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shoal.services.config.custom_recipes import base_of, built_on
from shoal.services.config.loading import without_settings
from shoal.services.config.settings import Settings
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_text, require_writable
from shoal.services.infra.logs import tell
from shoal.services.recipes.fill import maps_needed
from shoal.services.recipes.profile import (
    INDEX,
    Profile,
    cached_folder,
    load_profile,
    needs_recheck,
    require_recipe,
    save_profile,
)
from shoal.services.recipes.recipe import CALIBRATED_NAMES, EXACT, PRESET_NAMES, Recipe
from shoal.services.scheduler.core.tenants import AUTO


def profile_for(settings: Settings, checkpoint: Checkpoint, may_recheck: bool = True) -> Profile:
    """Returns a profile of just the recipes to be offered. A preset must be named to be one.

    A `balanced` that was never tried for flips is tried first, or else is served as `exact`.
    """
    definitions, is_users_folder = settings.custom_recipes, settings.profile is not None
    folder = settings.profile.expanduser() if settings.profile else cached_folder(checkpoint)
    profile = Profile(dict.fromkeys(CALIBRATED_NAMES, EXACT))
    is_needed = is_users_folder or (settings.prefill > 0 and settings.recipes != ["exact"])
    is_stored = is_users_folder or (is_needed and (folder / INDEX).exists())
    if is_stored:
        profile = load_profile(folder, checkpoint)
    named, known = _named(settings), [*dict.fromkeys([*profile.recipes, *PRESET_NAMES])]
    for name in named:
        require_recipe(name, [*known, *definitions])
    bases = [base_of(fields) for fields in definitions.values()]
    for name in bases:
        require_recipe(name, known)
    if not is_needed:  # every prompt will be prefilled exactly, whichever recipe it allows
        profile = Profile(dict.fromkeys([*CALIBRATED_NAMES, *named, *definitions], EXACT))
        return profile.only(settings.recipes or profile.recipes)

    lacking = sorted({*named, *bases}.intersection(PRESET_NAMES) - profile.recipes.keys())
    if lacking or not is_stored:
        options = [f"--add={','.join(lacking)}"] if lacking else []
        profile = _calibrated(settings, checkpoint, folder, options)
    if profile.needs_recheck and "balanced" in (*(settings.recipes or ["balanced"]), *bases):
        profile = _rechecked(settings, checkpoint, folder, profile, may_recheck)
    custom = _custom_recipes(settings, profile, checkpoint)
    if layers := {layer for _, layer in maps_needed(custom.values()) - profile.maps.keys()}:
        options = [f"--split={','.join(map(str, sorted(layers)))}"]
        profile = _calibrated(settings, checkpoint, folder, options)

    recipes = {**profile.recipes, **custom}
    if settings.cache_dtype == "int8":
        recipes = {n: r if n == "exact" else replace(r, cache="int8") for n, r in recipes.items()}
    usual = [name for name in recipes if name in named or name not in PRESET_NAMES]
    return replace(profile, recipes=recipes).only(settings.recipes or usual)


def _named(settings: Settings) -> list[str]:
    """Returns the recipes that the settings ask for.

    Tiers are checked later, against what is offered, so only their presets count.
    """
    tiers = settings.tiers.values() if settings.recipes is None else ()
    in_tiers = [name for tier in tiers for name in (tier.recipe, *(tier.recipes or ()))]
    default = [] if settings.recipe == AUTO else [settings.recipe]
    return [*default, *(settings.recipes or ()), *(n for n in PRESET_NAMES if n in in_tiers)]


def _custom_recipes(
    settings: Settings, profile: Profile, checkpoint: Checkpoint
) -> dict[str, Recipe]:
    custom = {}
    for name, fields in settings.custom_recipes.items():
        base = profile.recipes[base_of(fields)]
        try:
            custom[name] = built_on(base, fields)
            if profile.recipes.get(name, custom[name]) != custom[name]:
                raise ValueError("the profile already has another recipe of this name")
            custom[name].check_fit(checkpoint.spec)
        except ValueError as error:
            is_unsplit = base.split is None and "needs a split" in str(error)
            why = f", and {base_of(fields)} has none for this model" if is_unsplit else ""
            raise ShoalError(f"custom_recipes.{name}: {error}{why}") from error
    return custom


def _rechecked(
    settings: Settings, checkpoint: Checkpoint, folder: Path, profile: Profile, may_recheck: bool
) -> Profile:
    """Returns the profile with `balanced` tried for flips.

    A folder that the user named is never written to, so its copy in the cache is rechecked.
    """
    place = folder
    if settings.profile is not None:
        digest = hashlib.sha256(read_text(folder / INDEX).encode()).hexdigest()
        place = cached_folder(checkpoint).with_name(f"rechecked-{digest[:16]}")
        if (place / INDEX).exists() and not needs_recheck(place):
            return load_profile(place, checkpoint)
    if not may_recheck:
        return _with_exact_default(profile, folder, "this process does not calibrate")
    try:
        require_writable(place)
    except ShoalError as error:
        return _with_exact_default(profile, folder, str(error))
    if place != folder:
        save_profile(profile, place, checkpoint)
    tell("This profile's balanced was never tried for flips; trying it, once")
    return _run_calibration(settings, checkpoint, place, ["--recheck", f"--out={place}"])


def _with_exact_default(profile: Profile, folder: Path, reason: str) -> Profile:
    tell(
        f"balanced will run as exact: it was never tried for flips, and {reason}. "
        f"Run `shoal calibrate --recheck` with {folder}, or a copy of it, as --out."
    )
    quality = {name: measured for name, measured in profile.quality.items() if name != "balanced"}
    recipes = {**profile.recipes, "balanced": EXACT}
    return replace(profile, recipes=recipes, quality=quality, needs_recheck=False)


def _calibrated(
    settings: Settings, checkpoint: Checkpoint, folder: Path, options: Sequence[str]
) -> Profile:
    """Adds what the cached profile lacks. A folder that the user named is never written to."""
    if settings.profile is not None:
        raise ShoalError(
            f"the profile in {folder} lacks what these recipes need; "
            f"run `shoal calibrate {' '.join(options)}` with that folder as --out"
        )
    is_first = not (folder / INDEX).exists()
    lack = (
        "These weights have no profile yet" if is_first else "The profile lacks a recipe or a map"
    )
    tell(f"{lack}; calibrating, once")
    return _run_calibration(settings, checkpoint, folder, options)


def _run_calibration(
    settings: Settings, checkpoint: Checkpoint, folder: Path, options: Sequence[str]
) -> Profile:
    device = settings.device if settings.ray is None else "auto"  # the GPUs may be elsewhere
    # A process of its own gives back all its memory, on the GPU too, before workers start.
    command = [sys.executable, "-P", "-m", "shoal", "calibrate", *options]
    command += ["--dtype", settings.dtype, "--device", device, "--", checkpoint.name]
    variables = without_settings(os.environ)
    ended = subprocess.run(command, stdout=sys.stderr, env=variables, check=False)
    if ended.returncode < 0:
        raise ShoalError(f"calibration was killed by signal {-ended.returncode}")
    if ended.returncode > 0:
        raise SystemExit(ended.returncode)  # it has said why
    return load_profile(folder, checkpoint)
