"""What stands in for a model: a block holds a label that says what was computed into it."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.services.kv_cache.block_manager import Owner
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.tenants import Tenant, Tier

BLOCK_SIZE = 64
CHUNK_TOKENS = 256
CONTEXT = 1536
LAYERS = 4
SPEED = PrefillSpeed(row_s=5e-4, pair_s=1e-7)
RECIPES = {"exact": EXACT, "fast": Recipe(split=1)}
TENANTS = {
    "gold": Tenant("gold", Tier(("exact", "fast"), "auto", priority=2, ttft_target_s=2)),
    "strict": Tenant("strict", Tier(("exact",), "exact", cache_bytes=6)),
    "free": Tenant("free", Tier(("exact", "fast"), "fast", prompt_tokens_per_minute=4000)),
}

Label = tuple[object, object]
"""Of a block's lower layers, and of its upper layers."""


@dataclass(frozen=True)
class Prompt:
    number: int
    tokens: Sequence[int]
    tenant: Tenant
    salt: str
    root: bytes
    max_tokens: int
    poison: bool  # it kills any worker that computes it

    @property
    def owner(self) -> Owner:
        return Owner(self.tenant.name, self.tenant.tier.cache_bytes)

    def labels(self, recipe: str, deep: int, answer: Sequence[int] = ()) -> list[Label]:
        """What each block should hold, before repair. This owes nothing to the cache's keys."""
        tokens, content = [*self.tokens, *answer], 0
        labels: list[Label] = []
        for start in range(0, len(tokens), BLOCK_SIZE):
            content = hash((content, *tokens[start : start + BLOCK_SIZE]))
            lower = self.tenant.name, self.salt, recipe, content
            labels.append((lower, (lower, recipe == "exact" or start < deep)))
        return labels

    def rewritten(self, recipe: str, deep: int) -> list[int]:
        """The blocks that repair and tail change."""
        last = (len(self.tokens) - 1) // BLOCK_SIZE
        among = range(deep // BLOCK_SIZE, last + 1) if recipe != "exact" else ()
        return [index for index in among if index == last or (index + self.number) % 3 == 0]

    def final_labels(self, recipe: str, deep: int) -> list[Label]:
        labels = self.labels(recipe, deep)
        for index in self.rewritten(recipe, deep):
            labels[index] = labels[index][0], self.number
        return labels

    def token(self, position: int, recipe: str, deep: int) -> int:
        """It says where it belongs in the answer, and which cache it came from."""
        return position + CONTEXT * (0 if recipe == "exact" else 1 + deep // BLOCK_SIZE)
