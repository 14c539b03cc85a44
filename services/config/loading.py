"""Gathers settings from a YAML file, the environment and flags, of which the later win."""

import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shoal.services.config.problems import describe_problem
from shoal.services.config.settings import FILE_ONLY, FORMAT_VERSION, LISTS, Settings
from shoal.services.config.tenants import Section, TenantSettings, TierSettings
from shoal.services.config.yaml_file import Place, read_with_lines
from shoal.services.infra.errors import ShoalError, nearest, quoted

VARIABLES = {
    f"SHOAL_{name.upper()}": name for name in Settings.model_fields if name not in FILE_ONLY
}
_SECTIONS: dict[str, type[Section]] = {"tiers": TierSettings, "tenants": TenantSettings}
_MISSPELT = 0.8  # other programs' variables, and our secrets, are less like a setting than this


def load_settings(
    path: Path | None, flags: Mapping[str, Any], environment: Mapping[str, str] | None = None
) -> Settings:
    """Returns the validated settings.

    A value of None, or an empty variable, counts as not given.
    """
    in_file, lines = _read(path) if path else ({}, {})
    in_variables = _from_variables(environment or {})
    given = in_file, in_variables, flags
    values = {
        name: value for source in given for name, value in source.items() if value is not None
    }

    def where(place: Place) -> str:
        if not place or flags.get(place[0]) is not None:
            return ""
        if place[0] in in_variables:
            return f"SHOAL_{place[0].upper()}: "
        return f"{path}, line {lines[place]}: " if place in lines else where(place[:-1])

    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise ShoalError(_explain(error, where)) from error


def _explain(error: ValidationError, where: Callable[[Place], str]) -> str:
    """Describes the first problem.

    A misspelt name comes first, since it is why the right one is missing.
    """
    for problem in error.errors():
        if problem["type"] == "extra_forbidden":
            place = tuple(map(str, problem["loc"]))
            known = (_SECTIONS[place[0]] if place[1:] else Settings).model_fields
            name, hint = quoted(".".join(place)), nearest(place[-1], known)
            return f"{where(place)}unknown setting {name}{hint}"
    return where(tuple(map(str, error.errors()[0]["loc"]))) + describe_problem(error)


def _from_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for variable, text in environment.items():
        # Kubernetes makes variables with such values for each Service.
        if not variable.startswith("SHOAL_") or not text.strip() or text.startswith("tcp://"):
            continue
        if name := VARIABLES.get(variable):
            values[name] = listed(text) if name in LISTS else text.strip()
            continue
        name = variable.removeprefix("SHOAL_").lower()
        if near := difflib.get_close_matches(name, VARIABLES.values(), 1, _MISSPELT):
            raise ShoalError(f"unknown variable {variable}; did you mean SHOAL_{near[0].upper()}?")
    if values.get("block_size", "").isdecimal():  # pydantic takes no text for a choice of numbers
        values["block_size"] = int(values["block_size"])
    return values


def without_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Drops the settings' variables, for a child process that is told its settings another way."""
    return {name: text for name, text in environment.items() if name not in VARIABLES}


def listed(text: str) -> list[str]:
    """Splits a list at its commas."""
    return [item.strip() for item in text.split(",")]


def _read(path: Path) -> tuple[dict[str, Any], dict[Place, int]]:
    values, lines = read_with_lines(path)
    version = values.pop("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise ShoalError(f"{path} has version {version!r}; this Shoal reads {FORMAT_VERSION}")
    for name, value in values.items():
        if name not in Settings.model_fields and value is None:
            values[name] = ""  # or it would count as not given, and go unreported
        if name in FILE_ONLY and isinstance(value, dict):
            values[name] = {
                str(key): {} if entry is None else entry for key, entry in value.items()
            }
    is_spelt_right = values.keys() <= Settings.model_fields.keys()
    if (
        is_spelt_right
        and (values.get("tiers") or "tenants" in values)
        and not values.get("tenants")
    ):
        raise ShoalError(f"{path} lists no tenants, so no request would need a key")
    return values, lines
