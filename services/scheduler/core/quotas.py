"""Limits the prompt and output tokens that a tenant may use in a minute."""

import math
from collections import OrderedDict

from shoal.services.infra.errors import InvalidRequestError, OverloadedError
from shoal.services.scheduler.core.messages import PlacementRequest
from shoal.services.scheduler.core.tenants import Tier

_MINUTE_S = 60
_REMEMBERED_BATCHES = 256  # which is plenty, since a batch's answers arrive together


class _TokenBucket:
    """A bucket that holds a minute's tokens. It may go into debt, so that any one answer fits."""

    def __init__(self, unit: str, per_minute: int | None, now_s: float) -> None:
        self.per_minute = per_minute
        self.limit = f"this key's tenant may use {per_minute} {unit} a minute"
        self._full_at_s = now_s

    def require(self, now_s: float, reserved_tokens: int = 0) -> None:
        """Raises unless some tokens are left beyond the reserved ones."""
        if self.per_minute is None:
            return
        left_s = _MINUTE_S - max(self._full_at_s - now_s, 0)
        if left_s <= 0:
            raise OverloadedError(f"rate limit: {self.limit}", retry_after_s=-left_s)
        if reserved_tokens >= self.per_minute * left_s / _MINUTE_S:
            raise OverloadedError(
                f"rate limit: {self.limit}, and its open requests may yet use {reserved_tokens}; "
                "wait for one to end, or give each a lower max_tokens"
            )

    def spend(self, tokens: int, now_s: float) -> None:
        if self.per_minute is not None:
            self._full_at_s = max(self._full_at_s, now_s) + _MINUTE_S * tokens / self.per_minute


class TenantQuota:
    """One tenant's limits. Output is charged as it is made, and reserved until then.

    The answers to one call, a batch, are admitted or refused together. All but one of them must
    fit, so the output limit is never overdrawn by more than one answer's `max_tokens`.
    """

    def __init__(self, tier: Tier, now_s: float) -> None:
        self._reserved: dict[str, int] = {}  # output tokens, by attempt
        self._reserved_tokens = 0  # their sum
        # The attempt that came first in each batch. It holds the reservations of those to come.
        self._first_of_batch: OrderedDict[str, str] = OrderedDict()
        self.set_tier(tier, now_s)

    def set_tier(self, tier: Tier, now_s: float) -> None:
        """Applies the tier's limits, starting with full buckets."""
        self.tier = tier
        self._prompts = _TokenBucket("prompt tokens", tier.prompt_tokens_per_minute, now_s)
        self._outputs = _TokenBucket("output tokens", tier.output_tokens_per_minute, now_s)

    def require(self, request: PlacementRequest, now_s: float) -> None:
        """Raises unless the limits admit this new request."""
        if request.batch in self._first_of_batch:
            return
        if request.sibling_tokens >= (self._outputs.per_minute or math.inf):
            raise InvalidRequestError(
                f"max_tokens: the answers may use {request.sibling_tokens + request.max_tokens} "
                f"tokens in all, and {self._outputs.limit}; ask for fewer or shorter answers"
            )
        self._prompts.require(now_s)
        self._outputs.require(now_s, self._reserved_tokens + request.sibling_tokens)

    def open(self, name: str, request: PlacementRequest, now_s: float) -> None:
        """Reserves an admitted attempt's output, and charges its prompt unless it is a retry."""
        self._reserved[name] = request.max_tokens
        if not request.retry:
            self._prompts.spend(request.prompt_tokens, now_s)
            if first := self._first_of_batch.get(request.batch):
                self._release(first, request.max_tokens)
            elif request.batch:
                self._reserved[name] += request.sibling_tokens
                self._first_of_batch[request.batch] = name
                if len(self._first_of_batch) > _REMEMBERED_BATCHES:
                    self._first_of_batch.popitem(last=False)
        self._reserved_tokens += self._reserved[name]

    def extend(self, name: str, tokens: int, now_s: float) -> None:
        """Reserves more output for an open attempt, or raises as it would for a new request."""
        self._outputs.require(now_s, self._reserved_tokens)
        self._reserved[name] += tokens
        self._reserved_tokens += tokens

    def charge_output(self, name: str, tokens: int, now_s: float) -> None:
        self._outputs.spend(tokens, now_s)
        self._release(name, tokens)

    def refund_prompt(self, request: PlacementRequest, now_s: float) -> None:
        self._prompts.spend(-request.prompt_tokens, now_s)

    def close(self, name: str) -> None:
        """Releases what is still reserved for an attempt that has ended."""
        self._reserved_tokens -= self._reserved.pop(name)

    def _release(self, name: str, tokens: int) -> None:
        if released := min(tokens, self._reserved.get(name, 0)):
            self._reserved[name] -= released
            self._reserved_tokens -= released
