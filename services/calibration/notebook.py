"""What a calibration has found so far, kept on disk so that an interrupted one can go on.

It is scratch work: one that cannot be read, or that was for another task, is begun afresh.
"""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from shoal.services.engine.checkpoint import Checkpoint
from shoal.services.errors import ShoalError
from shoal.services.files import read_text, write_atomically
from shoal.services.recipes.fill import FillMap, MapKey
from shoal.services.recipes.profile import Profile, load_profile, save_profile
from shoal.services.recipes.recipe import Recipe

FOLDER = "unfinished"  # within the profile's


@dataclass(frozen=True)
class Tally:
    """Sums over some trials."""

    kl: float = 0.0
    asked: int = 0  # facts that both `exact` and the recipe recalled
    unasked: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.kl + other.kl, self.asked + other.asked, self.unasked + other.unasked)


class Notebook:
    def __init__(self, folder: Path, name: str) -> None:
        """`name` must differ for any two sets of trials."""
        self._path = folder / f"{name}.json"
        self._tallies: dict[str, list[Tally]] = {}
        with suppress(ShoalError, ValueError, TypeError, AttributeError):
            stored = json.loads(read_text(self._path)).items()
            self._tallies = {recipe: [Tally(*one) for one in own] for recipe, own in stored}

    def tallies(self, recipe: Recipe) -> list[Tally]:
        """One for each of the first few texts."""
        return self._tallies.get(repr(recipe), [])

    def add(self, recipe: Recipe, tally: Tally) -> None:
        self._tallies[repr(recipe)] = [*self.tallies(recipe), tally]
        plain = {name: list(map(astuple, own)) for name, own in self._tallies.items()}
        write_atomically(self._path, json.dumps(plain).encode())


def saved_maps(folder: Path, checkpoint: Checkpoint) -> dict[MapKey, FillMap]:
    try:
        return dict(load_profile(folder, checkpoint).maps)
    except ShoalError:
        return {}


def save_maps(maps: Mapping[MapKey, FillMap], folder: Path, checkpoint: Checkpoint) -> None:
    save_profile(Profile({}, maps), folder, checkpoint)


def discard(profile_folder: Path) -> None:
    shutil.rmtree(profile_folder / FOLDER, ignore_errors=True)
