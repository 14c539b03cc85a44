"""The file that `scripts/check-gpu` writes, and the table of targets that is made from it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Target:
    """A figure that must be at most `most` on one H100, for a model of Llama-3.1-8B's shape."""

    title: str
    most: float
    unit: str


TARGETS = {
    "exact": Target("First token of 32,768, `exact`", 1.2, "s"),
    "shallow": Target("The same with split 16, fp8, 10% repair and 25% density", 0.45, "s"),
    "stream": Target("A token of one stream at 2,048", 6.2, "ms"),
    "features": Target(
        "64 streams with penalties and log-probabilities, a tenth with a grammar", 1.1, "x plain"
    ),
    "checked": Target("Checked decoding, 64 streams", 1.15, "x plain"),
}


@dataclass(frozen=True)
class Figure:
    """One measurement. Its name is a key of `TARGETS` if it has a target."""

    name: str
    value: float
    unit: str
    note: str = ""

    def __str__(self) -> str:
        title = TARGETS[self.name].title if self.name in TARGETS else self.name
        return f"{title:72} {self.value:10.4g} {self.unit:7} {self.note}".rstrip()


@dataclass(frozen=True)
class Failure:
    """Something that went wrong in a part, which may still have gone on."""

    name: str
    cause: str

    def __str__(self) -> str:
        return f"FAILED {self.name}\n{self.cause}"


Finding = Figure | Failure | str
"""What a part yields. Text is a note."""


@dataclass
class PartResult:
    """All that one part has yielded."""

    figures: list[Figure] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    took_s: float = 0.0

    def add(self, finding: Finding) -> None:
        if isinstance(finding, Figure):
            self.figures.append(finding)
        elif isinstance(finding, Failure):
            self.failures.append(finding)
        else:
            self.notes.append(finding)


def save(path: Path, parts: Mapping[str, PartResult], is_rehearsal: bool) -> None:
    """Writes the results so far."""
    results = {name: asdict(part) for name, part in parts.items()}
    document = {"format_version": FORMAT_VERSION, "is_rehearsal": is_rehearsal, "parts": results}
    path.write_text(json.dumps(document, indent=2) + "\n")


def table(path: Path | None) -> str:
    """Returns the table of docs/gpu.md, with the figures in a file of results, if there is one."""
    measured, heading = {}, "Measured"
    if path is not None:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or document.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"{path} is not a file of results in format version {FORMAT_VERSION}")
        parts = document["parts"]
        measured = {one["name"]: one["value"] for part in parts.values() for one in part["figures"]}
        where = (
            "a CPU, as a rehearsal" if document["is_rehearsal"] else parts["machine"]["notes"][0]
        )
        heading = f"Measured on {where}"
    lines = [f"| Figure | Target on an H100 | {heading} |", "|---|---|---|"]
    for name, target in TARGETS.items():
        value = f"{measured[name]:.3g} {target.unit}" if name in measured else "Not yet"
        lines.append(f"| {target.title} | {target.most:g} {target.unit} | {value} |")
    return "\n".join(lines)
