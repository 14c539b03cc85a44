"""What the scheduler's core is told, and what it decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.tenants import Tenant, Tier

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = ("prefill", "decode")

TOO_SLOW = 2**31
"""The shortest prompt worth a handoff, on a link that works but is worth none."""


@dataclass(frozen=True)
class SchedulerPolicy:
    traits: Mapping[str, str]  # what every worker must have in common
    recipes: Mapping[str, Recipe]
    tenants: Mapping[str, Tenant]
    layers: int
    chunk_tokens: int
    short_prompt_tokens: int
    max_batch: int
    max_requests: int  # for each decode worker
    has_prefill_pool: bool
    heartbeat_timeout_s: float
    recovery_s: float
    tiers: Mapping[str, Tier] = field(default_factory=dict)  # by name, for tenants that come later
    window: int | None = None  # the model's
    is_recurrent: bool = False  # whether it has such layers


@dataclass(frozen=True)
class WorkerInfo:
    name: str  # new for each incarnation, so that nothing known of an old one applies
    role: Role
    traits: Mapping[str, str]
    recipes: frozenset[str]
    capacity_tokens: int


@dataclass(frozen=True)
class WorkerLoad:
    """A request's load on one worker. The worker reports it back for as long as it lasts."""

    request: str
    tokens: int  # to compute, on a prefill worker; to hold, on a decode worker
    work_s: float = 0.0
    size: int = 0  # its class, by the tokens to compute


@dataclass(frozen=True)
class Heartbeat:
    speeds: Mapping[str, PrefillSpeed]  # by recipes' pace
    shares: Sequence[WorkerLoad] = ()
    # The shortest prompt worth a handoff, by prefill worker. None where they could not pair;
    # missing where they have yet to try.
    links: Mapping[str, int | None] = field(default_factory=dict)
    draining: bool = False


@dataclass(frozen=True)
class PlacementRequest:
    """One attempt at a request."""

    tenant: str
    prompt_tokens: int
    answer_tokens: int  # that the decode worker will reserve at first
    recipes: Sequence[str]  # to choose from, most exact first
    landmarks: Mapping[int, bytes]
    timeout_s: float
    retry: bool = False  # it was admitted before, so it is not charged or refused again
    insist: bool = False  # it would rather wait for a prefill worker than be served exactly
    suspect: bool = False  # workers have failed on it more than once
    avoid: frozenset[str] = frozenset()  # those workers
    local: bool = False  # only a decode worker may prefill it
    batch: str = ""  # shared by the answers to one call, if it has several
    has_pictures: bool = False  # so only a prefill worker can prefill it
    max_tokens: int = 0  # that it may yet be answered with


@dataclass(frozen=True)
class Placement:
    recipe: str
    decode: str
    decode_share: WorkerLoad
    prefill: str | None = None  # None where the decode worker prefills, exactly
    prefill_share: WorkerLoad | None = None
    indexed_tokens: int = 0  # that the index said the prefilling worker had cached
    note: str = ""  # why the recipe is not the one that was asked for
