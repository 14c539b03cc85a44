"""Predicts the time that a request takes on a worker, for the tuner and the autoscaler."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shoal.services.capacity.steps import (
    DECODE,
    MIXED,
    StepCost,
    StepSize,
    finish_size,
    kind_of,
    size_of,
)
from shoal.services.recipes.recipe import EXACT, Recipe

_FREE = StepCost()


@dataclass(frozen=True)
class LatencyTargets:
    """The times to first token and between tokens that a request must meet to count as good."""

    ttft_s: float
    tbt_s: float  # for a request's mean time between tokens

    def met_by(self, ttft_s: float, tbt_s: float | None) -> bool:
        return ttft_s <= self.ttft_s and (tbt_s or 0) <= self.tbt_s


@dataclass(frozen=True)
class CostModel:
    """The costs of a service's steps, with the settings that decide their sizes."""

    steps: Mapping[str, StepCost]  # by kind
    recipes: Mapping[str, Recipe]
    chunk_tokens: int
    max_batch: int
    decode_tokens: int  # that one decode worker can hold

    def cost(self, kind: str) -> StepCost:
        """Returns the cost of a kind of step. One that no worker has taken yet is free."""
        return self.steps.get(kind, _FREE)

    def prefill_s(self, name: str | None, tokens: int, cached: int = 0) -> float:
        """Returns a prompt's time under this recipe, or with None on a decode worker."""
        recipe = EXACT if name is None else self.recipes[name]
        chunks = math.ceil((tokens - cached) / self.chunk_tokens)
        kind = MIXED if name is None else kind_of("chunk", recipe)
        seconds = self.cost(kind).seconds(size_of([range(cached, tokens)]), chunks)
        if name is None:
            return seconds
        if cached:
            seconds += self.cost(kind_of("restore", recipe)).seconds(StepSize(cached))
        if recipe.deepens and not recipe.skips_layers(tokens):
            deepening = self.cost(kind_of("deepen", recipe))
            seconds += deepening.seconds(size_of([range(cached, tokens)]), chunks)
        return seconds + self.cost(kind_of("finish", recipe)).seconds(finish_size(recipe, tokens))

    def step_s(self, streams: float, tokens_each: float) -> float:
        """Returns the time of a decode step for so many streams, of this context each."""
        return self.cost(DECODE).seconds(StepSize(0, 0, streams, streams * tokens_each))


def percentile(ordered: Sequence[float], share: float) -> float:
    """Returns a quantile of values in ascending order, interpolated between the two nearest."""
    rank = share * (len(ordered) - 1)
    below = int(rank)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (rank - below) * (ordered[above] - ordered[below])
