"""The simulator's inputs: what a model costs on some hardware, and the layout to simulate."""

from dataclasses import dataclass, field
from typing import Literal

from shoal.services.capacity.bounds import Counts
from shoal.services.capacity.model import CostModel, LatencyTargets
from shoal.services.capacity.steps import MIXED, StepCost, kind_of
from shoal.services.config.settings import Settings
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.costs import HandoffRule, Link, PrefillSpeed


@dataclass(frozen=True, kw_only=True)
class Costs:
    """All that the simulator knows of a model on some hardware, as `--costs` stores it."""

    format_version: Literal[1] = 1
    source: Literal["measured", "estimated"]
    model: str
    hardware: str
    device: str
    threads: int  # that each worker has
    date: str
    context: int
    layers: int
    chunk_tokens: int  # that the service takes by default
    recipes: dict[str, Recipe]  # most exact first
    quality: dict[str, str]  # what each recipe gives up, in words
    steps: dict[str, StepCost]  # by kind of step
    link: Link
    overhead_s: float  # that a request spends on its way to its workers and back
    token_bytes: int  # that one token takes in the cache, at full depth
    seam_bytes: int
    decode_tokens: int  # that a decode worker holds
    working_tokens: int  # that a prefill worker can compute at once
    store_bytes: int  # of a prefill worker's prefix cache, with the host tier
    is_recurrent: bool = False
    # The rows that checked decoding repairs for each token of an answer, by recipe. A recipe that
    # is not listed is simulated without repairs.
    repaired_rows: dict[str, float] = field(default_factory=dict)
    # The chance that a drafted token is right. It depends on the text, so nothing measures it.
    draft_acceptance: float = 0.0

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
        for name, rows in self.repaired_rows.items():
            if rows < 0 or (name in self.recipes and not self.recipes[name].decode_repair):
                raise ValueError(f"the recipe {name!r} cannot repair {rows} rows for each token")
        if not 0 <= self.draft_acceptance <= 1:
            raise ValueError("draft_acceptance must be from 0 to 1")

    def speed(self, recipe: Recipe | None) -> PrefillSpeed:
        """Returns the speed that a prefill worker would report, or with None a decode worker."""
        cost = self.steps[MIXED if recipe is None else kind_of("chunk", recipe)]
        depth = (recipe and recipe.split) or self.layers
        return PrefillSpeed(
            (cost.row_s + cost.fixed_s / self.chunk_tokens) / depth, cost.pair_s / depth
        )

    def stored_bytes(self, recipe: Recipe) -> float:
        """Returns the bytes that one token takes in a prefill worker's prefix cache."""
        if recipe.split is None:
            return self.token_bytes
        return self.token_bytes * recipe.split / self.layers + self.seam_bytes

    def upper_share(self, recipe: Recipe) -> float:
        """Returns the share of the layers that lie above the recipe's split."""
        return 1 - (recipe.split or self.layers) / self.layers

    def repair_cost(self, recipe: Recipe) -> StepCost:
        """Returns the cost of a decode repair, which runs prompt rows through the upper layers."""
        mixed, share = self.steps[MIXED], self.upper_share(recipe)
        return StepCost(share * mixed.fixed_s, share * mixed.row_s, share * mixed.pair_s)


@dataclass(frozen=True, order=True)
class Layout:
    """One way to deploy: the size of each pool, the recipe and the chunk size."""

    prefill: int  # 0 means colocated: the decode workers prefill
    decode: int
    recipe: str
    chunk_tokens: int

    @property
    def workers(self) -> int:
        return self.prefill + self.decode

    @property
    def counts(self) -> Counts:
        return {"prefill": self.prefill, "decode": self.decode}

    def __str__(self) -> str:
        if not self.prefill:
            return f"{self.decode} colocated"
        return f"{self.prefill} prefill and {self.decode} decode, recipe {self.recipe}"


@dataclass(frozen=True)
class Conditions:
    """The inputs that stay the same from one layout to the next."""

    costs: Costs
    settings: Settings
    targets: LatencyTargets

    def model(self, chunk_tokens: int) -> CostModel:
        costs, recipes = self.costs, {"exact": EXACT, **self.costs.recipes}
        return CostModel(
            costs.steps,
            recipes,
            chunk_tokens,
            self.settings.batch_on(costs.device),
            costs.decode_tokens,
        )

    def shortest_handoff(self) -> int | None:
        """Returns the shortest prompt that is worth a handoff, or None if none is."""
        costs, settings = self.costs, self.settings
        rule = HandoffRule(
            costs.token_bytes,
            costs.layers,
            settings.short_prompt_tokens,
            costs.context,
            settings.handoff == "always",
        )
        return rule.shortest(costs.link, costs.speed(None))
