"""A model's profile: what calibration found for it, and how that is stored on disk.

The folder holds `profile.json` and the safetensors file that it names. The JSON is written last, in
one step, so a reader sees either the old profile or the new one. A profile of format version 1 is
migrated as it is read, and is copied to a subfolder before anything is saved over it.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.infra.errors import ShoalError, first_line
from shoal.services.infra.files import cache_folder, read_text, write_atomically
from shoal.services.recipes.fill import FillMap, MapKey, map_outputs, maps_needed
from shoal.services.recipes.recipe import EXACT, FAR_BEYOND, Recipe

FORMAT_VERSION = 2
INDEX = "profile.json"
VERSION_1_FOLDER = "version-1"

_STORED_AS = {"fused": "fill", "layerwise": "inputs"}


@dataclass(frozen=True)
class TrialFidelity:
    """The flips that a recipe made, teacher-forced on `exact`'s answers to everyday prompts."""

    prompt_tokens: int  # in the longest prompt
    answers: int
    flipped_answers: int
    close_calls: int  # answers in which a sure token lost over half of its lead
    sure_tokens: int
    flipped_tokens: int


@dataclass(frozen=True)
class Quality:
    """How far a recipe strayed from `exact` on calibration's own held-out prompts."""

    kl: float  # in nats for each token of prose that follows the prompt
    # Buried facts that `exact` recalled, and that the recipe did. Only version 1 counted these.
    asked: int = 0
    asked_recalled: int = 0
    unasked: int = 0
    unasked_recalled: int = 0
    own_kl: float | None = None  # on the user's prompts, for a recipe that was chosen on those
    flips: TrialFidelity | None = None


@dataclass(frozen=True)
class Profile:
    """The recipes that a model can serve, with their fill maps and measured quality."""

    recipes: Mapping[str, Recipe]
    maps: Mapping[MapKey, FillMap] = field(default_factory=dict)
    quality: Mapping[str, Quality] = field(default_factory=dict)
    covered_tokens: int | None = None  # the longest prompts that the recipes were tried on
    importance: tuple[float, ...] = ()  # of each layer to prefill, where that has been measured
    needs_recheck: bool = False  # balanced was chosen without counting flips, and must not serve

    def trusted_tokens(self, name: str) -> int | None:
        """Returns the longest prompt that this recipe may serve, or None if there is no limit."""
        if self.recipes[name] == EXACT:
            return None
        if name != "balanced":
            return self.covered_tokens and FAR_BEYOND * self.covered_tokens
        if self.needs_recheck:
            return 0
        flips = self.quality[name].flips if name in self.quality else None
        return flips.prompt_tokens if flips else self.covered_tokens

    def digest(self) -> str:
        """Hashes everything in the profile that changes a cached block's contents."""
        recipes = {name: asdict(recipe) for name, recipe in self.recipes.items()}
        described = json.dumps(recipes, sort_keys=True).encode()
        return hashlib.sha256(described + _serialise(self.maps)).hexdigest()

    def only(self, names: Collection[str]) -> "Profile":
        """Returns a profile with only these recipes, and the maps that they need."""
        for name in names:
            require_recipe(name, self.recipes)
        recipes = {name: recipe for name, recipe in self.recipes.items() if name in names}
        needed = maps_needed(recipes.values())
        return replace(
            self,
            recipes=recipes,
            maps={key: fill_map for key, fill_map in self.maps.items() if key in needed},
            quality={name: quality for name, quality in self.quality.items() if name in names},
        )


def require_recipe(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ShoalError(f"recipe: unknown recipe {name!r}; choose from {', '.join(known)}")


def cached_folder(checkpoint: Checkpoint) -> Path:
    """Returns the folder in which a model's profile is kept by default."""
    return cache_folder() / "profiles" / checkpoint.fingerprint[:16]


def _serialise(maps: Mapping[MapKey, FillMap]) -> bytes:
    tensors: dict[str, Tensor] = {}
    for (kind, layer), fill_map in maps.items():
        name = f"{_STORED_AS[kind]}.{layer}"
        tensors |= {f"{name}.weight": fill_map.weight, f"{name}.bias": fill_map.bias}
    return safetensors.torch.save(tensors)


def save_profile(profile: Profile, folder: Path, checkpoint: Checkpoint) -> None:
    """Writes a profile to the folder, in place of any that is there."""
    data = _serialise(profile.maps)
    digest = hashlib.sha256(data).hexdigest()
    index = {
        "format_version": FORMAT_VERSION,
        "model": checkpoint.name,
        "fingerprint": checkpoint.fingerprint,
        "maps_sha256": digest,
        "recipes": {name: asdict(r) for name, r in profile.recipes.items() if name != "exact"},
        "quality": {name: asdict(quality) for name, quality in profile.quality.items()},
        "covered_tokens": profile.covered_tokens,
        "layer_importance": profile.importance,
        "needs_recheck": profile.needs_recheck,
    }
    _keep_version_1(folder)
    replaced = _maps_named_in(folder)
    write_atomically(_maps_path(folder, digest), data)
    write_atomically(folder / INDEX, json.dumps(index, indent=2).encode() + b"\n")
    if replaced is not None and replaced != _maps_path(folder, digest):
        replaced.unlink(missing_ok=True)


def load_profile(folder: Path, checkpoint: Checkpoint) -> Profile:
    """Reads a profile. Raises ShoalError if it is damaged, or was made for other weights."""
    text = read_text(folder / INDEX)
    try:
        index = json.loads(text)
        if index["format_version"] == 1:
            index = _migrated(index)
        if index["format_version"] != FORMAT_VERSION:
            raise ShoalError(
                f"the profile in {folder} has format version {index['format_version']!r}; "
                f"this Shoal reads 1 and {FORMAT_VERSION}"
            )
        if index["fingerprint"] != checkpoint.fingerprint:
            raise ShoalError(
                f"the profile in {folder} was made for other weights ({index['model']}, "
                f"{index['fingerprint'][:16]}) than these ({checkpoint.fingerprint[:16]})"
            )
        return _parse(index, folder, checkpoint.spec)
    except (ValueError, TypeError, KeyError, AttributeError, OSError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise ShoalError(
            f"the profile in {folder} is damaged ({problem}); run `shoal calibrate` again"
        ) from error


def profile_files(folder: Path) -> list[Path]:
    """Returns the files that make up the profile in this folder, if any, with the index last."""
    maps = _maps_named_in(folder)
    return [maps, folder / INDEX] if maps and maps.exists() else []


def needs_recheck(folder: Path) -> bool:
    """Tells from the index alone whether the profile's balanced has yet to be tried for flips."""
    try:
        index = json.loads(read_text(folder / INDEX))
        return bool((_migrated(index) if index["format_version"] == 1 else index)["needs_recheck"])
    except (ShoalError, ValueError, TypeError, KeyError, AttributeError):
        return False  # whoever loads it is told what is wrong


def _migrated(index: dict[str, Any]) -> dict[str, Any]:
    """Turns an index of format version 1 into one of version 2."""
    is_shortcut = EXACT.changed(index["recipes"].get("balanced", {})) != EXACT
    return index | {"format_version": 2, "needs_recheck": is_shortcut}


def _keep_version_1(folder: Path) -> None:
    """Copies a profile of version 1 to a subfolder, where its own release can still serve it."""
    files = profile_files(folder)
    if files and json.loads(read_text(folder / INDEX)).get("format_version") == 1:
        for path in files:
            write_atomically(folder / VERSION_1_FOLDER / path.name, path.read_bytes())


def _quality(fields: dict[str, Any]) -> Quality:
    flips = TrialFidelity(**fields["flips"]) if fields.get("flips") else None
    if flips and any(type(count) is not int or count < 0 for count in asdict(flips).values()):
        raise ValueError("a count under flips is not a whole number")
    return replace(Quality(**fields), flips=flips)


def _parse(index: dict[str, Any], folder: Path, spec: ModelSpec) -> Profile:
    path = _maps_path(folder, index["maps_sha256"])
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != index["maps_sha256"]:
        raise ValueError(f"{path.name} does not match its checksum")
    recipes = {name: EXACT.changed(fields) for name, fields in index["recipes"].items()}
    if "exact" in recipes:
        raise ValueError("it redefines the recipe exact")
    covered = index.get("covered_tokens")
    if covered is not None and (type(covered) is not int or covered < 1):
        raise ValueError("covered_tokens is not a whole number")
    profile = Profile(
        {"exact": EXACT, **recipes},
        _maps_in(safetensors.torch.load(data), spec),
        {name: _quality(fields) for name, fields in index["quality"].items()},
        covered,
        tuple(map(float, index.get("layer_importance", ()))),
        bool(index["needs_recheck"]) and "balanced" in recipes,
    )
    for name, recipe in recipes.items():
        recipe.check_fit(spec)
        for kind, layer in sorted(maps_needed([recipe]) - profile.maps.keys()):
            raise ValueError(f"{name} needs a {kind} map for layer {layer}, which is missing")
    return profile


def _maps_in(tensors: Mapping[str, Tensor], spec: ModelSpec) -> dict[MapKey, FillMap]:
    maps = {}
    for kind, stored_as in _STORED_AS.items():
        for layer in range(spec.layers):
            if (weight := tensors.get(f"{stored_as}.{layer}.weight")) is None:
                continue
            if weight.shape != (map_outputs((kind, layer), spec), spec.hidden):
                raise ValueError(f"the map for layer {layer} has the wrong shape")
            maps[kind, layer] = FillMap(weight, tensors[f"{stored_as}.{layer}.bias"])
    return maps


def _maps_path(folder: Path, digest: str) -> Path:
    return folder / f"maps-{bytes.fromhex(digest)[:8].hex()}.safetensors"


def _maps_named_in(folder: Path) -> Path | None:
    try:
        return _maps_path(folder, json.loads(read_text(folder / INDEX))["maps_sha256"])
    except (ShoalError, ValueError, TypeError, KeyError):
        return None
