"""Defines the recipe, which says how a prompt is prefilled.

docs/recipes.md explains each field.
"""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from shoal.services.engine.spec import ModelSpec
from shoal.services.infra.errors import nearest

Precision = Literal["full", "int8", "fp8", "fp4"]

CALIBRATED_NAMES = ("exact", "balanced", "fast")
TEXT_PRESETS = (
    "ridgefill", "ridgefill-published", "pop", "speed", "adept", "mixquant", "mixquant-fp8",
    "mixquant-int8", "flashprefill", "minference", "prune",
)  # fmt: skip
PRESET_NAMES = (*TEXT_PRESETS, "sharp", "sharp-spread")
FIRST_ROWS = 4  # always run at full depth: their activations are outliers, which no map predicts
FAR_BEYOND = 4  # a recipe other than balanced is trusted to this times the calibrated length
SPARSE_GRID = 64  # the tokens in a sparse block, as in kernels/interface.py
WINDOW, LINES, BLOCKS = "w", "l", "b"  # MInference's patterns

_DENSE_TOKENS = 128  # at least this many of a prompt's last tokens attend densely
_MINIMUMS = {
    "split": 1, "tail": 1, "repair_min": 0, "repair_max": 0, "decode_repair": 0, "fill_from": 0,
    "dense_layers": 0,
}  # fmt: skip
_FIELDS_NEEDING_SPLIT = (
    "fill", "tail", "repair_share", "repair_min", "choose", "exits", "decode_repair",
    "check_threshold", "fill_from",
)  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    """The shortcuts that a prefill takes: layers that tokens skip, precision and sparsity.

    Most tokens stop at the *split*. Their hidden states there are the *seams*, from which a linear
    map predicts (*fills*) the upper layers' KV cache. The *tail*, and the rows that are chosen for
    *repair*, run the upper layers as well.
    """

    split: int | None = None  # the first layer that most tokens skip; None runs them all
    precision: Precision = "full"
    tail: int = 32  # the number of last tokens that run at full depth
    repair_share: float = 0.0  # the share of the prompt that is repaired
    repair_min: int = 0  # the bounds on the number of repaired rows
    repair_max: int = 2048
    fill: Literal["fused", "layerwise", "identity", "none"] = "fused"
    choose: Literal["probe", "lower", "debiased", "random", "sharp", "spread"] = "probe"
    exits: tuple[int, ...] = ()  # at each of these layers, half the repaired rows are filled anew
    decode_repair: int = 0  # rows that decode may repair for each token that it makes
    check_threshold: float = 0.01  # the attention to a filled row at which decode repairs it
    sparsity: Literal["none", "flashprefill", "minference"] = "none"
    threshold: float = 0.1  # flashprefill keeps keys that score this share of the best
    density: float = 0.25  # minference keeps this share of the keys
    patterns: tuple[str, ...] = ()  # for minference: by layer, a letter for each head
    cache: Literal["full", "int8"] = "full"
    fill_from: int = 0  # in a prompt of fewer tokens, every token runs the upper layers too
    dense_layers: int = 0  # this many of the lowest attention layers are never sparse

    def __post_init__(self) -> None:
        self._check_fields()
        if problem := self._find_conflict():
            raise ValueError(problem)

    def changed(self, changes: Mapping[str, Any]) -> "Recipe":
        """Returns a copy with these fields changed. The values are as JSON or YAML gives them."""
        known = [field.name for field in fields(self)]
        for name in changes:
            if name not in known:
                raise ValueError(f"a recipe has no field {name!r}{nearest(str(name), known)}")
        values: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in changes.items()}
        return replace(self, **values)

    def check_fit(self, spec: ModelSpec) -> None:
        """Raises ValueError unless the recipe can run on a model of this shape."""
        layers, heads = spec.layers, spec.heads
        unfit_for_window = {
            "fill none": self.drops,
            "decode_repair": self.decode_repair,
            "sparsity minference": self.sparsity == "minference",
        }
        unfit_for_recurrence = unfit_for_window | {
            "exits": self.exits,
            "a split with no repair": self.is_thin,
            "fill_from": self.fill_from,
        }
        limits = (
            (spec.window, "a sliding window", unfit_for_window),
            (spec.recurrence, "recurrent layers", unfit_for_recurrence),
            (
                spec.latent,
                "a latent cache",
                {"fill none": self.drops, "sparsity": self.sparsity != "none"},
            ),
            (spec.layer_attention, "layers of several kinds", {"fill none": self.drops}),
            (
                any(layer.window for layer in spec.layer_attention),
                "a sliding window",
                {"sparsity minference": self.sparsity == "minference"},
            ),
        )
        for applies, trait, settings in limits:
            if applies and (used := [name for name, is_used in settings.items() if is_used]):
                raise ValueError(f"{used[0]} cannot be used on a model with {trait}")
        if self.prunes_images and not spec.vision:
            raise ValueError(f"choose {self.choose} is for a model that reads images")
        if self.split and not spec.planes_below(min(self.split, layers)):
            raise ValueError(f"split {self.split} has no layer with attention below it")
        if (top := max(self.split or 0, 0, *self.exits)) >= layers:
            raise ValueError(f"there is no layer {top}; the model's last is {layers - 1}")
        if self.patterns and [*map(len, self.patterns)] != [heads] * layers:
            raise ValueError(f"this model needs {layers} patterns of {heads} letters")

    @cached_property
    def form(self) -> str:
        """The prefix cache's name for the recipe's blocks.

        Recipes of one form compute the same blocks before repair and tail, so they share them.
        """
        parts = [self.precision, str(self.split or "all")]
        if self.fill != "fused":
            parts.append(f"{self.fill} fill")
        if self.sparsity == "flashprefill":
            parts.append(f"flashprefill {self.threshold}")
        if self.sparsity == "minference":
            parts.append(f"minference {self.density} {zlib.crc32(repr(self.patterns).encode()):x}")
        if self.dense_layers:
            parts.append(f"{self.dense_layers} dense")
        if self.cache != "full":
            parts.append(f"{self.cache} cache")
        if self.decode_repair:
            parts.append("with seams")
        return "/".join(parts)

    @property
    def deep_form(self) -> str:
        """The form of blocks whose upper layers were computed and not filled."""
        return f"{self.form}/deep"

    @cached_property
    def warm_form(self) -> str:
        """The form of the repaired blocks that a decode worker keeps after an answer."""
        return f"{self.form}/warm {zlib.crc32(repr(self).encode()):x}"

    @property
    def state_form(self) -> str:
        """The form of the recurrent state that is saved beside the blocks."""
        return f"{self.form}/state"

    @property
    def pace(self) -> str:
        """The key for measured speeds. Recipes of one pace take about as long for a layer."""
        return self.precision if self.sparsity == "none" else f"{self.precision}/{self.sparsity}"

    @property
    def drops(self) -> bool:
        """Whether the upper layers have no cache at all for most of the prompt."""
        return self.fill == "none"

    @property
    def prunes_images(self) -> bool:
        """Whether the recipe drops image tokens at the split and keeps all text."""
        return self.choose in ("sharp", "spread")

    @property
    def is_thin(self) -> bool:
        """Whether prefill needs no upper layer. Decode then runs the first rows and the tail."""
        repairs = self.repair_max and (self.repair_share or self.repair_min)
        return self.split is not None and not repairs

    @property
    def deepens(self) -> bool:
        """Whether prefill can *deepen* leading rows: run them all through the upper layers."""
        return self.split is not None and not self.is_thin and not self.drops

    @property
    def stays_warm(self) -> bool:
        """Whether a later turn may start from the blocks that an earlier turn has left.

        Rows that were repaired for one question do not serve the next, unless decode checks.
        """
        repairs_once = self.deepens and not self.decode_repair
        return self.form != EXACT.form and not self.drops and not repairs_once

    def skips_layers(self, prompt_tokens: int) -> bool:
        """Returns whether most tokens of a prompt of this length stop at the split."""
        return self.split is not None and prompt_tokens >= self.fill_from

    def tail_rows(self, prompt_tokens: int) -> int:
        """Returns how many of a prompt's last tokens run at full depth."""
        return self.tail if self.skips_layers(prompt_tokens) else prompt_tokens

    def repair_rows(self, prompt_tokens: int) -> int:
        """Returns how many rows prefill repairs in a prompt of this length."""
        return min(max(round(self.repair_share * prompt_tokens), self.repair_min), self.repair_max)

    def decode_start(self, prompt_tokens: int) -> int:
        """Returns the position from which the decode worker computes."""
        if not self.is_thin:
            return prompt_tokens - 1
        return start if (start := prompt_tokens - self.tail) > FIRST_ROWS else 0

    def opening_rows(self, prompt_tokens: int) -> int:
        """Returns how many of the prompt's first rows the decode worker computes as well."""
        return FIRST_ROWS if self.is_thin and self.decode_start(prompt_tokens) else 0

    def sparse_tokens(self, prompt_tokens: int) -> int:
        """Returns how many leading tokens attend sparsely. They make whole sparse blocks."""
        if self.sparsity == "none":
            return 0
        dense = max(_DENSE_TOKENS, self.tail if self.is_thin else 0)
        return max(prompt_tokens - dense, 0) // SPARSE_GRID * SPARSE_GRID

    def _check_fields(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                known = ", ".join(get_args(field.type))
                raise ValueError(f"unknown {name} {value!r}; choose from {known}")
            if field.type is float and not (type(value) in (int, float) and 0 <= value <= 1):
                raise ValueError(f"{name} must be from 0 to 1")
            is_whole = type(value) is int and _MINIMUMS.get(name, 0) <= value < 2**31
            if name in _MINIMUMS and (name, value) != ("split", None) and not is_whole:
                raise ValueError(f"{name} must be a whole number, at least {_MINIMUMS[name]}")
        if type(self.exits) is not tuple or any(type(layer) is not int for layer in self.exits):
            raise ValueError("exits must be a list of layers")
        if type(self.patterns) is not tuple or any(
            type(heads) is not str or heads.strip(WINDOW + LINES + BLOCKS)
            for heads in self.patterns
        ):
            raise ValueError("patterns must give each layer a word of the letters w, l and b")

    def _find_conflict(self) -> str | None:
        if self.sparsity == "minference" and not self.patterns:
            return "sparsity minference needs each head's pattern; start from base: minference"
        if self.dense_layers and self.sparsity == "none":
            return "dense_layers needs a sparsity: without one, every layer is dense"
        if self.split is None:
            used = [
                name
                for name in _FIELDS_NEEDING_SPLIT
                if getattr(self, name) != getattr(Recipe, name)
            ]
            return (
                f"{used[0]} needs a split: without one, every token runs every layer"
                if used
                else None
            )
        if self.drops and (self.exits or self.decode_repair):
            name = "exits" if self.exits else "decode_repair"
            return (
                f"{name} needs a fill: with fill none, a dropped token has no upper cache to repair"
            )
        if self.drops and not self.is_thin and self.choose == "probe":
            return (
                "choose probe reads filled keys, and fill none has none; choose debiased or lower"
            )
        if self.prunes_images and (self.is_thin or not self.drops):
            return f"choose {self.choose} prunes, so it needs fill none and a repair_share"
        if self.exits and (self.is_thin or self.fill != "fused"):
            return "exits are for repaired rows, so they need a repair_share and fill fused"
        if self.fill_from and not self.deepens:
            return "fill_from runs the upper layers at prefill, so it needs a fill and a repair"
        if any(low >= high for low, high in pairwise((self.split, *self.exits))):
            return "exits must rise, from above the split"
        return None


EXACT = Recipe()


def depths(recipes: Iterable[Recipe], layers: int) -> dict[Precision, int]:
    """Returns how many layers a prefill worker must load in each precision."""
    needed: dict[Precision, int] = {}
    for recipe in recipes:
        depth = recipe.split if recipe.split and recipe.is_thin else layers
        needed[recipe.precision] = max(needed.get(recipe.precision, 0), depth)
    return needed
