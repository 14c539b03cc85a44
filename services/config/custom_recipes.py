"""Validates and builds the recipes that the settings file defines as changes to others."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator

from shoal.services.recipes.presets import preset
from shoal.services.recipes.recipe import CALIBRATED_NAMES, EXACT, PRESET_NAMES, WINDOW, Recipe
from shoal.services.scheduler.core.tenants import AUTO


def new_name(name: str) -> str:
    """Returns the name if a custom recipe may have it. Raises ValueError."""
    if name in (*CALIBRATED_NAMES, *PRESET_NAMES, AUTO):
        raise ValueError(f"{name} is the name of one of Shoal's own recipes; choose another")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}", name):
        raise ValueError("a recipe's name has up to 40 letters, digits, dots and dashes")
    return name


def base_of(fields: Mapping[str, Any]) -> str:
    """Returns the name of the recipe that a custom one changes."""
    return str(fields.get("base", "exact"))


def built_on(base: Recipe, fields: Mapping[str, Any]) -> Recipe:
    """Applies a custom recipe's fields to its base."""
    return base.changed({name: value for name, value in fields.items() if name != "base"})


def _can_work(fields: dict[str, Any]) -> dict[str, Any]:
    """Checks the fields as far as can be done with no model, on a base that rules nothing out."""
    name, base = base_of(fields), Recipe(1, repair_share=0.1)
    if name in PRESET_NAMES:
        base = preset(name, 2, [1, 1], [WINDOW])
    built_on(EXACT if name == "exact" else replace(base, exits=()), fields)
    return fields


RecipeName = Annotated[str, AfterValidator(new_name)]
RecipeFields = Annotated[dict[str, Any], AfterValidator(_can_work)]
