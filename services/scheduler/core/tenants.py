"""Defines tenants, and the tiers that say what they may have."""

from dataclasses import dataclass

AUTO = "auto"
"""As a recipe's name, this asks for the most exact one that should meet the tier's target."""

_WEIGHT_PER_PRIORITY = 4


@dataclass(frozen=True)
class Tier:
    """A class of service: its recipes, priority, latency targets and limits."""

    recipes: tuple[str, ...]  # those allowed, most exact first
    default_recipe: str
    priority: int = 0
    ttft_target_s: float | None = None
    tbt_target_s: float | None = None
    prompt_tokens_per_minute: int | None = None
    output_tokens_per_minute: int | None = None
    cache_bytes: int | None = None
    name: str = ""  # empty for that of tenants who are given none

    @property
    def weight(self) -> int:
        """The tier's share of the workers. It is not a strict rank, so no tier starves."""
        return int(_WEIGHT_PER_PRIORITY**self.priority)


@dataclass(frozen=True)
class Tenant:
    """A client of the service, with its own queue, quota and cache."""

    name: str
    tier: Tier
    cache_group: str | None = None  # tenants in one group share cached blocks
