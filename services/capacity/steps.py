"""Describes the cost of a worker's step, whose time is taken to be linear in its sizes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.core.costs import finish_rows

DECODE = "decode"
"""The kind of a decode worker's step that only makes tokens."""

MIXED = "mixed"
"""The kind of a decode worker's step that also computes prompts."""


def kind_of(action: Literal["chunk", "finish", "restore", "deepen"], recipe: Recipe) -> str:
    """Returns the kind of a prefill worker's step, under which its cost is stored."""
    return f"{action} {recipe.form}"


class StepSize(NamedTuple):
    """The amounts of work in one step."""

    rows: float = 0  # tokens of prompts
    pairs: float = 0  # each is such a row and a key that it attends to
    streams: float = 0
    context: float = 0  # the streams' cached tokens, in all


@dataclass(frozen=True)
class StepCost:
    """The seconds that a step takes in any case, and for each unit of its `StepSize`."""

    fixed_s: float = 0.0
    row_s: float = 0.0
    pair_s: float = 0.0
    stream_s: float = 0.0
    context_s: float = 0.0

    def seconds(self, size: StepSize, steps: float = 1) -> float:
        """Returns the time for work of this size in all, spread over so many steps."""
        rows, pairs, streams, context = size
        prompts_s = rows * self.row_s + pairs * self.pair_s
        return steps * self.fixed_s + prompts_s + streams * self.stream_s + context * self.context_s


def size_of(spans: Iterable[range], streams: int = 0, context: float = 0) -> StepSize:
    """Returns the size of a step that computes these positions of prompts, beside its streams."""
    rows = pairs = 0
    for span in spans:
        rows += len(span)
        pairs += len(span) * (span.start + span.stop) // 2
    return StepSize(rows, pairs, streams, context)


def finish_size(recipe: Recipe, tokens: int, deep: int = 0) -> StepSize:
    """Returns the size of a prompt's last step, which runs its probe, repair and tail."""
    rows = 0 if recipe.split is None else finish_rows(recipe, tokens - deep)
    return StepSize(rows, rows * tokens)
