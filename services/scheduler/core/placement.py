"""Chooses a request's workers, weighing what they have cached against what they have to do."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter

from shoal.services.kv_cache.blocks import out_of_sight
from shoal.services.kv_cache.keys import Key, disk_form
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.scheduler.core.costs import held_tokens, prefill_s
from shoal.services.scheduler.core.fleet import SIZES, Fleet, WorkerState
from shoal.services.scheduler.core.messages import (
    TOO_SLOW,
    Placement,
    PlacementRequest,
    SchedulerPolicy,
    WorkerLoad,
)
from shoal.services.scheduler.core.messages import Ticket as Ticket
from shoal.services.scheduler.core.quarantine import Quarantine

# Computing a prefix again delays later requests too, and takes cache twice.
_RECOMPUTE_WEIGHT = 3
_MOST_FOLLOWERS = 16  # of one cold prefix, before a second worker computes it too
_REMEMBERED_KEYS = 2**16
_INDEX_LAG_S = 1
_DISK_SHARE = 0.5  # of a hit in memory, which a hit on disk counts as


class Wait(Enum):
    """The reason why a request cannot be placed yet."""

    FOR_PREFILL = auto()
    FOR_DECODE = auto()  # a slot in a batch
    FOR_MEMORY = auto()  # of a decode worker


@dataclass(frozen=True)
class PlacementEstimate:
    """The expected cost of prefilling a request under one recipe."""

    recipe: str
    work_s: float
    wait_s: float  # for what the workers have already
    size: int
    workers: int  # that could do it
    local: bool


class Placer:
    """Estimates and chooses placements. It changes nothing in the fleet."""

    def __init__(self, policy: SchedulerPolicy, fleet: Fleet, quarantine: Quarantine) -> None:
        self._policy = policy
        self._fleet = fleet
        self._quarantine = quarantine
        # The index knows nothing of prompts still being computed, or done since a look-up.
        self._recent: OrderedDict[Key, Ticket] = OrderedDict()

    def estimate(self, ticket: Ticket, recipe: str, now_s: float) -> PlacementEstimate:
        """Returns what the request would cost on the best worker, under this recipe."""
        tokens = ticket.request.prompt_tokens
        if prefills := self._prefills(ticket, recipe):
            worker, share = self._best_prefill(ticket, recipe, prefills)
            size = self._size_class(
                tokens - ticket.cached(worker.name, self._policy.recipes[recipe].form)
            )
            wait_s = _wait_s(worker, share.work_s, size, now_s)
            return PlacementEstimate(recipe, share.work_s, wait_s, size, len(prefills), local=False)
        decodes = self._fleet.ready("decode")
        if not decodes:
            return PlacementEstimate(recipe, 0, 0, self._size_class(tokens), 1, local=True)
        forms = self._reusable_forms(ticket, recipe)
        worker = self._best_decode(ticket, decodes, *forms)
        share = self._local_share(ticket, worker, self._local_hit(ticket, worker, forms))
        wait_s = _wait_s(worker, share.work_s, share.size, now_s)
        return PlacementEstimate(recipe, share.work_s, wait_s, share.size, len(decodes), local=True)

    def choose(self, ticket: Ticket, plan: PlacementEstimate, now_s: float) -> Placement | Wait:
        """Returns the request's placement, or what it must wait for.

        Prefill workers get little at a time, so that the queue's order decides who is next.
        """
        if prefills := self._prefills(ticket, plan.recipe):
            prefills = self._quarantine.usable(ticket, prefills)
            size, enough = plan.size, 2 * self._policy.chunk_tokens
            is_free = any(
                p.requests_by_size[size] < 2 or p.tokens_by_size[size] < enough for p in prefills
            )
            return self._hand_off(ticket, plan, prefills) if is_free else Wait.FOR_PREFILL
        if self._awaits_prefill(ticket, plan.recipe, now_s):
            return Wait.FOR_PREFILL
        holders = self._able_to_finish(ticket, plan.recipe)
        if not (decodes := holders or self._able_to_prefill(ticket)):
            return self._lack_of_room(ticket)
        forms = self._reusable_forms(ticket, plan.recipe) if holders else [EXACT.form]
        decode = self._best_decode(ticket, decodes, *forms)
        indexed = self._local_hit(ticket, decode, forms)
        name = plan.recipe if indexed > ticket.cached(decode.name, EXACT.form) else "exact"
        share = self._local_share(ticket, decode, indexed)
        return Placement(name, decode.name, share, indexed_tokens=indexed)

    def remember(self, ticket: Ticket, placement: Placement) -> None:
        """Records where a prompt went, so that others with its prefix can follow it."""
        form = (self._policy.recipes[placement.recipe] if placement.prefill else EXACT).form
        for digest in ticket.request.landmarks.values():
            self._recent[form, digest] = ticket
            self._recent.move_to_end((form, digest))
        while len(self._recent) > _REMEMBERED_KEYS:
            self._recent.popitem(last=False)

    def _hand_off(
        self, ticket: Ticket, plan: PlacementEstimate, prefills: list[WorkerState]
    ) -> Placement | Wait:
        recipe, handoff_tokens = self._policy.recipes[plan.recipe], _handoff_tokens(ticket.request)
        skipped = self._skipped_tokens(ticket, recipe)
        decodes = self._quarantine.usable(ticket, self._with_room(ticket, recipe, skipped))
        while prefills and decodes:
            prefill, share = self._best_prefill(ticket, plan.recipe, prefills)
            name = prefill.name
            if linked := [
                d for d in decodes if (d.links.get(name) or handoff_tokens + 1) <= handoff_tokens
            ]:
                warm = self._reusable_forms(ticket, plan.recipe) if recipe.stays_warm else ()
                decode = self._best_decode(ticket, linked, recipe.form, recipe.deep_form, *warm)
                held = WorkerLoad(ticket.name, self._held_tokens(ticket, decode, recipe, skipped))
                work = WorkerLoad(ticket.name, share.tokens, share.work_s, plan.size)
                indexed = ticket.cached(prefill.name, recipe.form)
                return Placement(plan.recipe, decode.name, held, name, work, indexed)
            prefills.remove(prefill)
        # Those with a good link are full, or still pairing. Holding others back helps neither.
        return Wait.FOR_PREFILL if decodes else self._lack_of_room(ticket)

    def _lack_of_room(self, ticket: Ticket) -> Wait:
        decodes = self._quarantine.usable(ticket, self._fleet.ready("decode"))
        return Wait.FOR_MEMORY if any(map(self._has_slot, decodes)) else Wait.FOR_DECODE

    def _has_slot(self, decode: WorkerState) -> bool:
        return len(decode.shares) < (decode.member.max_batch or self._policy.max_batch)

    def _reusable_forms(self, ticket: Ticket, name: str) -> list[str]:
        """Returns the forms of the blocks from which a decode worker could go on by itself."""
        recipe = self._policy.recipes[name]
        if not recipe.stays_warm or ticket.request.insist or self._policy.window:
            return [EXACT.form]
        return [EXACT.form, recipe.warm_form, *([] if recipe.split else [recipe.form])]

    def _able_to_finish(self, ticket: Ticket, name: str) -> list[WorkerState]:
        """Returns the decode workers that have so much of the prompt that they should finish it.

        A shortcut must never be slower than `exact`, so that is also so wherever computing the
        rest exactly beats a handoff. None should if the answer must not depend on the cache. Nor
        can one past a sliding window, where a worker that has a prompt's end lacks its start, or
        with recurrent layers, whose state a decode worker does not keep.
        """
        policy, recipe = self._policy, self._policy.recipes[name]
        tokens, forms = ticket.request.prompt_tokens, self._reusable_forms(ticket, name)
        is_exact = recipe.form == EXACT.form
        if tokens <= policy.short_prompt_tokens or not any(map(ticket.overlap.get, forms)):
            return []
        if self._skipped_tokens(ticket, EXACT) or policy.is_recurrent:
            return []
        if ticket.request.insist and not is_exact:
            return []
        # An exact prompt gains no time from a handoff, which serves to spare the streams.
        handoff_s = 0 if is_exact or policy.always_hand_off else self._handoff_s(ticket, recipe)

        def should_finish(hit: int) -> bool:
            is_short = tokens - hit <= policy.short_prompt_tokens
            return hit > 0 and (is_short or self._local_s(ticket, hit) < handoff_s)

        decodes = self._able_to_prefill(ticket)
        return [
            decode for decode in decodes if should_finish(self._local_hit(ticket, decode, forms))
        ]

    def _handoff_s(self, ticket: Ticket, recipe: Recipe) -> float:
        """Returns the time that an idle prefill worker with the best cache would take."""
        if (speed := self._fleet.speeds.get(("prefill", recipe.pace))) is None:
            return math.inf
        hit, deep = (
            max(ticket.overlap.get(form, {}).values(), default=0)
            for form in (recipe.form, recipe.deep_form)
        )
        tokens = ticket.request.prompt_tokens
        return prefill_s(speed, recipe, self._policy.layers, tokens, hit, min(deep, hit))

    def _is_short(self, ticket: Ticket, recipe: str) -> bool:
        if ticket.request.has_images:
            return False
        short = ticket.request.prompt_tokens <= self._policy.short_prompt_tokens
        return short or ticket.request.local or bool(self._able_to_finish(ticket, recipe))

    def _prefills(self, ticket: Ticket, recipe: str) -> list[WorkerState]:
        """Returns the prefill workers that are worth a handoff for this request."""
        request, handoff_tokens = ticket.request, _handoff_tokens(ticket.request)
        if self._is_short(ticket, recipe):
            return []
        able = [
            worker
            for worker in self._fleet.ready("prefill")
            if worker.shortest_handoff <= handoff_tokens and recipe in worker.member.recipes
        ]
        if not request.avoid:
            return able
        trusted = [worker for worker in able if worker.name not in request.avoid]
        return trusted or (able if request.insist else [])

    def _awaits_prefill(self, ticket: Ticket, recipe: str, now_s: float) -> bool:
        """Says whether to wait for a prefill worker, when none can take the request now."""
        fleet = self._fleet
        if not self._policy.has_prefill_pool or self._is_short(ticket, recipe):
            return False
        if any(recipe in worker.member.recipes for worker in fleet.ready("prefill")):
            # It could not pair, and will try again. Only a begun answer is worth that wait.
            recent = now_s < ticket.arrived_s + self._policy.recovery_s
            return ticket.request.retry and ticket.request.insist and recent
        waits = fleet.expects if ticket.request.insist else fleet.settling
        return waits("prefill", now_s)

    def _skipped_tokens(self, ticket: Ticket, recipe: Recipe) -> int:
        """Returns how many tokens a handoff leaves out, as outside the sliding window."""
        return out_of_sight(recipe.decode_start(ticket.request.prompt_tokens), self._policy.window)

    def _able_to_prefill(self, ticket: Ticket) -> list[WorkerState]:
        """Returns the decode workers that could take the request now, and prefill it too."""
        return self._quarantine.usable(ticket, self._with_room(ticket, EXACT), is_local=True)

    def _with_room(self, ticket: Ticket, recipe: Recipe, skipped: int = 0) -> list[WorkerState]:
        """Returns the decode workers that have a slot and the memory for the request."""
        request, form = ticket.request, recipe.form
        prompt = held_tokens(recipe, self._policy.layers, request.prompt_tokens)
        tokens = prompt - skipped + request.answer_tokens
        return [
            worker
            for worker in self._fleet.ready("decode")
            if self._has_slot(worker)
            and (
                (lacking := worker.tokens + tokens - worker.member.capacity_tokens) <= 0
                or lacking <= ticket.cached(worker.name, form) - skipped
                or not worker.shares
            )
        ]

    def _best_prefill(
        self, ticket: Ticket, name: str, prefills: list[WorkerState]
    ) -> tuple[WorkerState, WorkerLoad]:
        """Returns the cheapest worker and its load. Equal ones have their caches used in turn."""
        recipe, tokens = self._policy.recipes[name], ticket.request.prompt_tokens
        speed = self._fleet.speeds["prefill", recipe.pace]
        cached, deep = self._holders(ticket, recipe.form), ticket.overlap.get(recipe.deep_form, {})
        prefills = self._computing_prefix(ticket, cached, prefills, recipe.form) or prefills
        cached = _with_disk(ticket, recipe.form, cached)
        by_hits: defaultdict[tuple[int, int], list[WorkerState]] = defaultdict(list)
        for worker in prefills:
            by_hits[cached.get(worker.name, 0), deep.get(worker.name, 0)].append(worker)
        options = []
        for (hit, deep_hit), workers in by_hits.items():
            work_s = prefill_s(speed, recipe, self._policy.layers, tokens, hit, min(deep_hit, hit))
            worker = min(workers, key=attrgetter("work_s", "written_tokens"))
            cost = worker.work_s + _RECOMPUTE_WEIGHT * work_s, worker.written_tokens
            options.append((cost, worker, WorkerLoad(ticket.name, tokens - hit, work_s)))
        return min(options, key=lambda option: option[0])[1:]

    def _computing_prefix(
        self, ticket: Ticket, cached: Mapping[str, int], prefills: list[WorkerState], form: str
    ) -> list[WorkerState]:
        """Returns any worker that is computing much more of the prompt than is cached anywhere."""
        indexed = ticket.overlap.get(form, {})
        if cached is indexed:
            return []
        most = max(indexed.values(), default=0) + ticket.request.prompt_tokens // 2
        ahead = [worker for worker in prefills if cached.get(worker.name, 0) >= most]
        return [worker for worker in ahead if 0 < len(worker.shares) < _MOST_FOLLOWERS]

    def _best_decode(
        self, ticket: Ticket, decodes: list[WorkerState], form: str, *others: str
    ) -> WorkerState:
        if avoid := ticket.request.avoid:
            decodes = [worker for worker in decodes if worker.name not in avoid] or decodes
        held = dict(_with_disk(ticket, EXACT.form, self._holders(ticket, form)))
        for other in others:
            for name, tokens in ticket.overlap.get(other, {}).items():
                held[name] = max(held.get(name, 0), tokens)
        costs = [worker.load - _RECOMPUTE_WEIGHT * held.get(worker.name, 0) for worker in decodes]
        return decodes[costs.index(min(costs))]

    def _holders(self, ticket: Ticket, form: str) -> Mapping[str, int]:
        """Returns each worker's cached tokens, by the index and by the closest recent request."""
        indexed = ticket.overlap.get(form, {})
        for tokens, digest in ticket.request.landmarks.items():
            other = self._recent.get((form, digest))
            if other is None or other.placement is None:
                continue
            if other.prefilled_s is None or other.prefilled_s > ticket.arrived_s - _INDEX_LAG_S:
                names = other.placement.decode, other.placement.prefill or other.placement.decode
                return {**indexed, **{name: max(indexed.get(name, 0), tokens) for name in names}}
        return indexed

    def _held_tokens(
        self, ticket: Ticket, decode: WorkerState, recipe: Recipe, skipped: int = 0
    ) -> int:
        prompt = held_tokens(recipe, self._policy.layers, ticket.request.prompt_tokens)
        shared = 0 if recipe.drops else ticket.cached(decode.name, recipe.form)
        return prompt - max(shared, skipped) + ticket.request.answer_tokens

    def _local_hit(self, ticket: Ticket, decode: WorkerState, forms: Sequence[str]) -> int:
        return 0 if self._policy.is_recurrent else max(ticket.cached(decode.name, f) for f in forms)

    def _local_s(self, ticket: Ticket, hit: int) -> float:
        speed = self._fleet.speeds["decode", EXACT.pace]
        return prefill_s(speed, EXACT, self._policy.layers, ticket.request.prompt_tokens, hit)

    def _local_share(self, ticket: Ticket, decode: WorkerState, hit: int) -> WorkerLoad:
        held, size = (
            self._held_tokens(ticket, decode, EXACT),
            self._size_class(ticket.request.prompt_tokens - hit),
        )
        return WorkerLoad(ticket.name, held, self._local_s(ticket, hit), size)

    def _size_class(self, tokens: int) -> int:
        bounds = (self._policy.chunk_tokens * 4**size for size in range(SIZES - 1))
        return sum(tokens > bound for bound in bounds)


def _with_disk(ticket: Ticket, form: str, cached: Mapping[str, int]) -> Mapping[str, int]:
    """Adds the workers that have the prompt on disk. Each decides for itself whether to load it."""
    if not (on_disk := ticket.overlap.get(disk_form(form))):
        return cached
    credits = {name: int(_DISK_SHARE * tokens) for name, tokens in on_disk.items()}
    return {**cached, **{name: max(cached.get(name, 0), hit) for name, hit in credits.items()}}


def _handoff_tokens(request: PlacementRequest) -> int:
    """Returns the length by which links are judged. To keep its recipe, a request takes any."""
    return TOO_SLOW if request.insist else request.prompt_tokens


def _wait_s(worker: WorkerState, work_s: float, size: int, now_s: float) -> float:
    """Estimates a prompt's wait. Those up to its size go first, and longer ones get half a step."""
    before_s = sum(share.work_s for share in worker.shares.values() if share.size <= size)
    wait_s = before_s + min(worker.work_s - before_s, before_s + work_s)
    return max(min(wait_s, worker.work_s - (now_s - worker.progress_s)), 0)
