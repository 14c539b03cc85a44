"""How one prompt is prefilled, as plain data."""

from dataclasses import dataclass
from typing import Literal, get_args

Precision = Literal["full", "int8", "fp8"]

CALIBRATED_NAMES = ("exact", "balanced", "fast")


@dataclass(frozen=True)
class Recipe:
    split: int | None = None  # the first layer that most tokens skip; None runs them all
    precision: Precision = "full"
    tail: int = 32  # last tokens, run at full depth
    repair_share: float = 0.0  # of the prompt, run at full depth where the tail attends most
    repair_min: int = 0  # bounds on those rows, in tokens
    repair_max: int = 2048

    def __post_init__(self) -> None:
        if self.precision not in get_args(Precision):
            raise ValueError(f"unknown precision {self.precision!r}")
        if not 0 <= self.repair_share <= 1:
            raise ValueError("repair_share must be from 0 to 1")
        for name, least in {"split": 1, "tail": 1, "repair_min": 0, "repair_max": 0}.items():
            value = getattr(self, name)
            if (name, value) != ("split", None) and (type(value) is not int or value < least):
                raise ValueError(f"{name} must be a whole number, at least {least}")

    @property
    def form(self) -> str:
        """Recipes of one form compute the same blocks, until repair and tail."""
        return f"{self.precision}/{self.split or 'all'}"

    @property
    def deep_form(self) -> str:
        """Of blocks whose upper layers were computed, not filled."""
        return f"{self.form}/deep"

    def repair_rows(self, prompt_tokens: int) -> int:
        return min(max(round(self.repair_share * prompt_tokens), self.repair_min), self.repair_max)


EXACT = Recipe()
