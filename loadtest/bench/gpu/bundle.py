"""Gathers what an offline GPU host lacks for the check: the packages beside torch, and a model."""

import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shoal.services.engine.weights.checkpoint import find_weights

_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")
_UNUSED_PARTS_OF_RAY = (
    "jars", "rllib", "data", "serve", "train", "tune", "llm", "dashboard/client",
)  # fmt: skip


def write_bundle(folder: Path, project: Path, model: str, python_version: str) -> None:
    """Fills `packages` and `model` in a new folder, with the releases that are installed here."""
    folder.mkdir(parents=True)
    packages = folder / "packages"
    subprocess.run(
        [
            sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile",
            "--only-binary=:all:", f"--python-version={python_version}", f"--target={packages}",
            *(f"--platform={platform}" for platform in _PLATFORMS), *pinned_packages(project),
        ],
        check=True,
    )  # fmt: skip
    for part in _UNUSED_PARTS_OF_RAY:
        shutil.rmtree(packages / "ray" / part, ignore_errors=True)
    shutil.copytree(find_weights(model), folder / "model")


def pinned_packages(project: Path) -> list[str]:
    """Returns all that the project needs, but for torch and what comes with it."""
    needed = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    names = _with_dependencies(needed) - _with_dependencies(["torch"])
    return [f"{name}=={distribution(name).version}" for name in sorted(names)]


def _with_dependencies(requirements: Iterable[str]) -> set[str]:
    seen: set[tuple[str, str]] = set()
    waiting = [(text, "") for text in requirements]
    while waiting:
        text, extra = waiting.pop()
        needed = Requirement(text)
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            new = {
                (str(canonicalize_name(needed.name)), own) for own in ("", *needed.extras)
            } - seen
            seen |= new
            waiting += [
                (more, own) for name, own in new for more in distribution(name).requires or ()
            ]
    return {name for name, _ in seen}
