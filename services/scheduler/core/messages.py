"""Defines what the scheduler's core is told, and what it decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shoal.services.kv_cache.keys import Overlap
from shoal.services.recipes.recipe import Recipe
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.tenants import Tenant, Tier

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = ("prefill", "decode")

TOO_SLOW = 2**31
"""This stands for the shortest prompt worth a handoff, on a link too slow for any."""


@dataclass(frozen=True)
class SchedulerPolicy:
    """The settings that the scheduler's decisions depend on."""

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
    always_hand_off: bool = False  # even where a decode worker is estimated to be quicker


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker says of itself when it joins."""

    name: str  # new for each incarnation, so that nothing known of an old one applies
    role: Role
    traits: Mapping[str, str]
    recipes: frozenset[str]
    capacity_tokens: int
    max_batch: int = 0  # a decode worker's, which may be under the policy's; 0 takes that


@dataclass(frozen=True)
class WorkerLoad:
    """A request's load on one worker. The worker reports it back for as long as it lasts."""

    request: str
    tokens: int  # to compute, on a prefill worker; to hold, on a decode worker
    work_s: float = 0.0
    size: int = 0  # its class, by the tokens to compute


@dataclass(frozen=True)
class Heartbeat:
    """A worker's periodic report."""

    speeds: Mapping[str, PrefillSpeed]  # by recipes' pace
    shares: Sequence[WorkerLoad] = ()
    # The shortest prompt worth a handoff, by prefill worker. None where they could not pair;
    # missing where they have yet to try.
    links: Mapping[str, int | None] = field(default_factory=dict)
    draining: bool = False


@dataclass(frozen=True)
class PlacementRequest:
    """A gateway's request for workers on which to run one attempt."""

    tenant: str
    prompt_tokens: int
    answer_tokens: int  # that the decode worker will reserve at first
    recipes: Sequence[str]  # to choose from, most exact first
    landmarks: Mapping[int, bytes]
    timeout_s: float
    retry: bool = False  # it was admitted before, so it is not charged or refused again
    insist: bool = False  # it would rather wait for a prefill worker than be served exactly
    suspect: bool = False  # its last attempt failed, and it has made no token since
    avoid: frozenset[str] = frozenset()  # the workers on which it has failed
    local: bool = False  # only a decode worker may prefill it
    batch: str = ""  # shared by the answers to one call, if it has several
    has_images: bool = False  # so only a prefill worker can prefill it
    max_tokens: int = 0  # that it may yet be answered with
    sibling_tokens: int = 0  # the sum of `max_tokens` over the batch's other answers
    fingerprint: bytes = b""  # the same for every copy of the request that its tenant sends


@dataclass(frozen=True)
class Placement:
    """The workers and the recipe that an attempt is given."""

    recipe: str
    decode: str
    decode_share: WorkerLoad
    prefill: str | None = None  # None where the decode worker prefills, exactly
    prefill_share: WorkerLoad | None = None
    indexed_tokens: int = 0  # that the index said the prefilling worker had cached
    note: str = ""  # why the recipe is not the one that was asked for


@dataclass(eq=False)
class Ticket:
    """The scheduler's record of one attempt, from its admission to its end."""

    name: str
    request: PlacementRequest
    overlap: Overlap  # as the index had it on arrival
    arrived_s: float
    placement: Placement | None = None
    prefilled_s: float | None = None
    local: bool = False  # whether a decode worker was to prefill it, as planned on arrival
    answered_tokens: int = 0

    def cached(self, worker: str, form: str) -> int:
        """Returns how many of the prompt's tokens the worker had cached in this form."""
        return self.overlap.get(form, {}).get(worker, 0)
