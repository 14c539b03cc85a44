"""Who is asking, what they may have, and how much of it they have had."""

from dataclasses import dataclass

from shoal.services.infra.errors import OverloadedError

AUTO = "auto"
"""In place of a recipe: the most exact one that should meet the tier's target."""

_WEIGHT_PER_PRIORITY = 4
_MINUTE_S = 60


@dataclass(frozen=True)
class Tier:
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
        """A share, not a rank, so that no tier starves."""
        return int(_WEIGHT_PER_PRIORITY**self.priority)


@dataclass(frozen=True)
class Tenant:
    name: str
    tier: Tier
    cache_group: str | None = None  # tenants in one group share cached blocks


class Quota:
    """A token bucket that holds a minute's worth. It may go into debt, so any one request fits."""

    def __init__(self, what: str, per_minute: int | None, now_s: float) -> None:
        self._what = what
        self._per_minute = per_minute
        self._full_at_s = now_s

    def require(self, now_s: float, reserved_tokens: int = 0) -> None:
        """Refuses a request unless some is left beyond what open requests may yet use."""
        if self._per_minute is None:
            return
        limit = f"rate limit: this key's tenant may use {self._per_minute} {self._what} a minute"
        left_s = _MINUTE_S - max(self._full_at_s - now_s, 0)
        if left_s <= 0:
            raise OverloadedError(limit, retry_after_s=-left_s)
        if reserved_tokens >= self._per_minute * left_s / _MINUTE_S:
            raise OverloadedError(
                f"{limit}, and its open requests may yet use {reserved_tokens}; "
                "wait for one to end, or give each a lower max_tokens"
            )

    def spend(self, tokens: int, now_s: float) -> None:
        if self._per_minute is not None:
            self._full_at_s = max(self._full_at_s, now_s) + _MINUTE_S * tokens / self._per_minute
