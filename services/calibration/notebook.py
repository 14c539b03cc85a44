"""Keeps a calibration's progress on disk, so that an interrupted one can resume.

The files are scratch: any that cannot be read, or that belong to another task, are ignored.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shoal.services.engine.weights.checkpoint import Checkpoint
from shoal.services.infra.errors import ShoalError
from shoal.services.infra.files import read_text, write_atomically
from shoal.services.recipes.fill import FillMap, MapKey
from shoal.services.recipes.profile import Profile, load_profile, save_profile
from shoal.services.recipes.recipe import Recipe

FOLDER = "unfinished"  # within the profile's


class TrialLog:
    """Holds a few numbers for each recipe and document of one set of trials."""

    def __init__(self, folder: Path, name: str) -> None:
        """`name` must differ for any two sets of trials."""
        self._path = folder / f"{name}.json"
        self._entries: dict[str, Sequence[float]] = {}
        with suppress(ShoalError, ValueError, TypeError, AttributeError):
            stored = json.loads(read_text(self._path)).items()
            self._entries = {key: [float(number) for number in values] for key, values in stored}

    def find(self, recipe: Recipe, document: int) -> Sequence[float] | None:
        """Returns the numbers logged for this recipe and document, if there are any."""
        return self._entries.get(f"{document} {recipe!r}")

    def add(self, recipe: Recipe, document: int, numbers: Sequence[float]) -> None:
        self._entries[f"{document} {recipe!r}"] = numbers
        write_atomically(self._path, json.dumps(self._entries).encode())


def saved_maps(folder: Path, checkpoint: Checkpoint) -> dict[MapKey, FillMap]:
    """Returns the fill maps that an interrupted calibration saved, which may be none."""
    try:
        return dict(load_profile(folder, checkpoint).maps)
    except ShoalError:
        return {}


def save_maps(maps: Mapping[MapKey, FillMap], folder: Path, checkpoint: Checkpoint) -> None:
    save_profile(Profile({}, maps), folder, checkpoint)


def discard(profile_folder: Path) -> None:
    """Removes the saved progress from a profile's folder."""
    shutil.rmtree(profile_folder / FOLDER, ignore_errors=True)
