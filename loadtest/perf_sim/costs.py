"""All that the simulator knows of a model on some hardware, and the layouts that it tries."""

from dataclasses import dataclass, replace
from typing import Literal

from shoal.services.capacity.bounds import Counts
from shoal.services.capacity.model import CostModel, LatencyTargets
from shoal.services.capacity.steps import MIXED, StepCost, kind_of
from shoal.services.config.settings import Settings
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.costs import HandoffRule, Link, PrefillSpeed


@dataclass(frozen=True, kw_only=True)
class Costs:
    format_version: Literal[1] = 1
    source: Literal["measured", "estimated"]
    model: str
    hardware: str
    device: str
    threads: int  # of each worker
    date: str
    context: int
    layers: int
    chunk_tokens: int  # that the service takes by default
    recipes: dict[str, Recipe]  # most exact first
    quality: dict[str, str]  # what each recipe gives up, in words
    steps: dict[str, StepCost]  # by kind
    link: Link
    overhead_s: float  # of a request's way to its workers and back
    token_bytes: int  # of cache, at full depth
    seam_bytes: int
    decode_tokens: int  # that a decode worker holds
    working_tokens: int  # that a prefill worker computes in
    store_bytes: int  # that it caches in, with the host tier
    is_recurrent: bool = False

    def __post_init__(self) -> None:
        kinds = ["decode", MIXED, *(kind_of("chunk", recipe) for recipe in self.recipes.values())]
        for kind in kinds:
            if kind not in self.steps or sum(vars(self.steps[kind]).values()) <= 0:
                raise ValueError(f"there is no cost for the step {kind!r}")
        sizes = (
            self.layers,
            self.chunk_tokens,
            self.token_bytes,
            self.threads,
            self.link.bytes_per_s,
        )
        if min(sizes) <= 0 or min(self.decode_tokens, self.working_tokens) < self.context:
            raise ValueError("its sizes are impossible")

    def speed(self, recipe: Recipe | None) -> PrefillSpeed:
        """As a prefill worker would tell the scheduler, or with None a decode worker."""
        cost = self.steps[MIXED if recipe is None else kind_of("chunk", recipe)]
        depth = (recipe and recipe.split) or self.layers
        return PrefillSpeed(
            (cost.row_s + cost.fixed_s / self.chunk_tokens) / depth, cost.pair_s / depth
        )

    def stored_bytes(self, recipe: Recipe) -> float:
        """For one token in a prefill worker's store."""
        if recipe.split is None:
            return self.token_bytes
        return self.token_bytes * recipe.split / self.layers + self.seam_bytes


@dataclass(frozen=True, order=True)
class Layout:
    prefill: int  # 0 is colocated
    decode: int
    recipe: str
    chunk_tokens: int

    @property
    def workers(self) -> int:
        return self.prefill + self.decode

    @property
    def counts(self) -> Counts:
        return {"prefill": self.prefill, "decode": self.decode}

    def shifted(self, to_prefill: int) -> "Layout":
        return replace(self, prefill=self.prefill + to_prefill, decode=self.decode - to_prefill)

    def __str__(self) -> str:
        if not self.prefill:
            return f"{self.decode} colocated"
        return f"{self.prefill} prefill and {self.decode} decode, recipe {self.recipe}"


@dataclass(frozen=True)
class Conditions:
    """What stays the same from one layout to the next."""

    costs: Costs
    settings: Settings
    targets: LatencyTargets

    def model(self, chunk_tokens: int) -> CostModel:
        costs, recipes = self.costs, {"exact": EXACT, **self.costs.recipes}
        return CostModel(
            costs.steps, recipes, chunk_tokens, self.settings.max_batch, costs.decode_tokens
        )

    def shortest_handoff(self) -> int | None:
        costs, settings = self.costs, self.settings
        rule = HandoffRule(
            costs.token_bytes,
            costs.layers,
            settings.short_prompt_tokens,
            costs.context,
            settings.handoff == "always",
        )
        return rule.shortest(costs.link, costs.speed(None))
