"""The scheduler: admits requests, queues them fairly, and places them as workers have room.

Call `decide` after every other call, and `check` several times in each heartbeat timeout.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, replace

from shoal.services.infra.errors import OverloadedError, ShoalError, UnavailableError
from shoal.services.kv_cache.keys import Overlap
from shoal.services.scheduler.core.fairness import FairQueue
from shoal.services.scheduler.core.fidelity import AuditLedger
from shoal.services.scheduler.core.fleet import Fleet
from shoal.services.scheduler.core.messages import (
    Placement,
    PlacementRequest,
    SchedulerPolicy,
    WorkerInfo,
)
from shoal.services.scheduler.core.placement import PlacementEstimate, Placer, Ticket, Wait
from shoal.services.scheduler.core.tenants import Quota, Tier

NO_DECODE_WORKER = "no decode worker is running"
HISTORY = 10_000
_RETRY_HEAD_START_S = 60
_BATCHES = 256  # remembered; the answers of each arrive together


@dataclass(frozen=True)
class _Lane:
    """Requests that wait for the same thing, so that none is stuck behind another kind."""

    short: bool
    local: bool
    size: int
    retry: bool
    insist: bool
    suspect: bool


@dataclass
class _Waiting:
    plan: PlacementEstimate
    lane: _Lane
    note: str
    passed_tokens: int = 0  # of decode memory, taken by others while it waited for some


def _unanswered(ticket: Ticket) -> int:
    return max(ticket.demand.max_tokens - ticket.answered_tokens, 0)


class Scheduler:
    def __init__(self, policy: SchedulerPolicy, epoch: str, now_s: float) -> None:
        """`epoch` must differ each time that the scheduler starts."""
        self.fleet = Fleet(policy, epoch, now_s)
        self.fidelity = AuditLedger([name for name in policy.recipes if name != "exact"])
        self.tickets: dict[str, Ticket] = {}
        self.history: deque[Ticket] = deque(maxlen=HISTORY)  # first attempts, as admitted
        self.answered_tokens = 0
        self.tokens_at_ends = deque([0], maxlen=HISTORY)  # that count, as each answer ended
        self.started_s = now_s
        self.waited_s = dict.fromkeys(Wait, 0.0)  # over all requests
        self.prefill_queue_s = 0.0  # in which any request waited for a prefill worker
        self._blocked: list[tuple[Wait, int]] = []  # so many requests, since the last decision
        self._decided_s = now_s
        self.policy = policy
        self._epoch = epoch
        self._placer = Placer(policy, self.fleet)
        self._admitted = 0
        self._lanes: defaultdict[_Lane, FairQueue[Ticket]] = defaultdict(FairQueue)
        self._waiting: dict[Ticket, _Waiting] = {}
        self._new_of: dict[str, OrderedDict[Ticket, None]] = {}  # waiting, and not retries
        self._refused: dict[str, ShoalError] = {}
        self._batches: deque[str] = deque(maxlen=_BATCHES)  # that quotas have let in
        self._suspect: Ticket | None = None
        self._tiers: dict[str, Tier] = {}  # these two are by tenant
        self._allowances: dict[str, tuple[Quota, Quota]] = {}
        # By tenant: output tokens that open requests may yet use, which its quota sets aside.
        self._reserved: Counter[str] = Counter()
        for name, tenant in policy.tenants.items():
            self.enrol(name, tenant.tier, now_s)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def waiting_for(self, cause: Wait) -> int:
        """Counts the requests that lacked this at the last decision."""
        return sum(count for lacked, count in self._blocked if lacked is cause)

    def replaced_defaults(self) -> dict[str, str]:
        """Returns a sentence on each tier's default recipe that the audit has had replaced."""
        notes: dict[str, str] = {}
        for tier in dict.fromkeys([*self.policy.tiers.values(), *self._tiers.values()]):
            recipe = tier.default_recipe
            if safer := self.fidelity.replacement(recipe, tier.recipes):
                notes.setdefault(recipe, self.fidelity.explain(recipe, safer))
        return notes

    def enrol(self, tenant: str, tier: Tier, now_s: float) -> None:
        """One that is new, or has moved to another tier, starts with its allowances full."""
        if self._tiers.get(tenant) != tier:
            self._tiers[tenant] = tier
            self._allowances[tenant] = (
                Quota("prompt tokens", tier.prompt_tokens_per_minute, now_s),
                Quota("output tokens", tier.output_tokens_per_minute, now_s),
            )

    def join(self, member: WorkerInfo, now_s: float) -> None:
        """A worker that was only cut off from us still has what we placed on it."""
        self.fleet.join(member, now_s)
        worker = self.fleet.workers[member.name]
        for ticket in self.tickets.values():
            placement, prefilling = ticket.placement, ticket.prefilled_s is None
            if placement is None:
                continue
            if placement.decode == member.name:
                share = placement.decode_share
                worker.add(share if prefilling else replace(share, work_s=0), now_s)
            elif prefilling and placement.prefill_share and placement.prefill == member.name:
                worker.add(placement.prefill_share, now_s)

    def submit(self, demand: PlacementRequest, overlap: Overlap, now_s: float) -> str:
        """Refuses the request now, or returns the name under which it will be decided."""
        self._admitted += 1
        note = ""
        if safer := self._replacement(demand):
            note = self.fidelity.explain(demand.recipes[0], safer)
            demand = replace(demand, recipes=(safer,))
        ticket = Ticket(f"{self._epoch}-{self._admitted}", demand, overlap, now_s)
        plan, wait_s = self._plan(ticket, now_s)
        if not demand.retry:
            self._admit(demand, wait_s, now_s)
            self._new_of.setdefault(demand.tenant, OrderedDict())[ticket] = None
            ticket.local = plan.local
            self.history.append(ticket)
        short = demand.prompt_tokens <= self.policy.short_prompt_tokens
        lane = _Lane(short, plan.local, plan.size, demand.retry, demand.insist, demand.suspect)
        self._lanes[lane].add(ticket, demand.tenant, self._tier(demand).weight, plan.work_s)
        self._waiting[ticket] = _Waiting(plan, lane, note)
        self.tickets[ticket.name] = ticket
        self._reserved[demand.tenant] += demand.max_tokens
        return ticket.name

    def answered(self, name: str, tokens: int, now_s: float) -> None:
        """So many more tokens have come. The first show that prefill is over."""
        if ticket := self.tickets.get(name):
            self._allowances[ticket.demand.tenant][1].spend(tokens, now_s)
            self._reserved[ticket.demand.tenant] -= min(tokens, _unanswered(ticket))
            self.answered_tokens += tokens
            ticket.answered_tokens += tokens
            self._prefilled(ticket, now_s)

    def ended(self, name: str, now_s: float) -> None:
        """However it ended, and whether or not it was placed."""
        self._refused.pop(name, None)
        ticket = self.tickets.pop(name, None)
        if ticket is None:
            return
        self._reserved[ticket.demand.tenant] -= _unanswered(ticket)
        ticket.overlap = {}  # the ticket is remembered for a while
        if ticket.prefilled_s is not None:
            self.tokens_at_ends.append(self.answered_tokens)
        if ticket.placement is None:
            self._dequeue(ticket, served=False)
        else:
            self._prefilled(ticket, now_s)
            if decode := self.fleet.workers.get(ticket.placement.decode):
                decode.remove(name, now_s)

    def check(self, now_s: float) -> list[str]:
        """Returns the workers that have just been given up on."""
        gone = self.fleet.check(now_s)
        if not self.fleet.ready("decode") and not self.fleet.expects("decode", now_s):
            for ticket in list(self._waiting):
                self._refuse(ticket, UnavailableError(NO_DECODE_WORKER), now_s)
        return gone

    def decide(self, now_s: float) -> dict[str, Placement | ShoalError]:
        decisions: dict[str, Placement | ShoalError] = dict(self._refused)
        self._refused.clear()
        self._count_waiting(now_s)
        lanes = {lane: queue.head() for lane, queue in self._lanes.items() if queue}
        starved: list[_Waiting] = []
        while lanes:
            lane = max(lanes, key=lambda lane: self._urgency(lanes[lane], now_s))
            ticket = lanes.pop(lane)
            if lane.suspect and self._suspect is not None:
                continue  # one at a time, so that the one that kills workers dies alone
            waiting = self._waiting[ticket]
            choice = self._placer.choose(ticket, waiting.plan, now_s)
            if isinstance(choice, Wait):
                self._blocked.append((choice, len(self._lanes[lane])))
                if choice is Wait.FOR_PREFILL:
                    continue
                if waiting.passed_tokens > ticket.demand.prompt_tokens:
                    self._blocked += [(choice, len(self._lanes[other])) for other in lanes]
                    break  # or small requests could keep a large one out for ever
                starved.append(waiting)
            else:
                self._place(ticket, choice, now_s)
                decisions[ticket.name] = replace(choice, note=waiting.note)
                for passed in starved:
                    passed.passed_tokens += choice.decode_share.tokens
                if self._lanes[lane]:
                    lanes[lane] = self._lanes[lane].head()
        return decisions

    def _count_waiting(self, now_s: float) -> None:
        for cause, count in self._blocked:
            self.waited_s[cause] += count * (now_s - self._decided_s)
        if self.waiting_for(Wait.FOR_PREFILL):
            self.prefill_queue_s += now_s - self._decided_s
        self._blocked, self._decided_s = [], now_s

    def _tier(self, demand: PlacementRequest) -> Tier:
        return self._tiers[demand.tenant]

    def _replacement(self, demand: PlacementRequest) -> str | None:
        """A later attempt keeps its recipe, since it may have to rebuild an answer's cache."""
        tier = self._tier(demand)
        if demand.retry or tuple(demand.recipes) != (tier.default_recipe,):
            return None
        if not demand.has_pictures:
            return self.fidelity.replacement(tier.default_recipe, tier.recipes)
        # Only a prefill worker reads pictures, so it must have the recipe and run all of them.
        able = [name for name in tier.recipes if not self.policy.recipes[name].is_thin]
        safer = self.fidelity.replacement(tier.default_recipe, able)
        offered = (safer in worker.member.recipes for worker in self.fleet.ready("prefill"))
        return safer if any(offered) else None

    def _urgency(self, ticket: Ticket, now_s: float) -> float:
        waited_s = now_s - ticket.arrived_s + ticket.demand.retry * _RETRY_HEAD_START_S
        return (waited_s + 1) * self._tier(ticket.demand).weight

    def _plan(self, ticket: Ticket, now_s: float) -> tuple[PlacementEstimate, float]:
        """The most exact recipe that should meet the target, or else the quickest; and its wait."""
        demand, tier = ticket.demand, self._tier(ticket.demand)
        target_s = min(tier.ttft_target_s or demand.timeout_s, demand.timeout_s)
        options = []
        for recipe in demand.recipes:
            plan = self._placer.estimate(ticket, recipe, now_s)
            queued_s = sum(
                queue.work_ahead_s(demand.tenant, tier.weight, plan.work_s)
                for lane, queue in self._lanes.items()
                if lane.local == plan.local and lane.size <= plan.size
            )
            wait_s = plan.wait_s + queued_s / plan.workers
            if wait_s + plan.work_s <= target_s:
                return plan, wait_s
            options.append((plan, wait_s))
        return min(options, key=lambda option: option[0].work_s + option[1])

    def _admit(self, demand: PlacementRequest, wait_s: float, now_s: float) -> None:
        fleet = self.fleet
        if not fleet.ready("decode") and not fleet.settling("decode", now_s):
            raise UnavailableError(NO_DECODE_WORKER)
        prompts, outputs = self._allowances[demand.tenant]
        if not demand.batch or demand.batch not in self._batches:
            prompts.require(now_s)
            outputs.require(now_s, self._reserved[demand.tenant])
            if demand.batch:  # which may overdraw as a whole, like any one request
                self._batches.append(demand.batch)
        if wait_s > demand.timeout_s:
            raise OverloadedError(
                f"the service is overloaded: the request would wait about {wait_s:.1f} s, "
                f"and its deadline is in {demand.timeout_s:.1f} s",
                retry_after_s=wait_s - demand.timeout_s,
            )
        if len(self.tickets) >= self.policy.max_requests * fleet.most_decodes:
            self._make_room(demand, now_s)
        prompts.spend(demand.prompt_tokens, now_s)

    def _make_room(self, demand: PlacementRequest, now_s: float) -> None:
        """A full queue refuses whichever tenant is furthest over its share of it."""

        def crowding(tenant: str, more: int = 0) -> float:
            weight = self._tiers[tenant].weight
            return (len(self._new_of.get(tenant, ())) + more) / weight

        full = OverloadedError(
            f"the queue is full: there are {self.policy.max_requests} requests "
            "for each decode worker"
        )
        worst = max(self._new_of, key=crowding, default=demand.tenant)
        if crowding(worst) <= crowding(demand.tenant, more=1):
            raise full
        self._refuse(next(reversed(self._new_of[worst])), full, now_s)

    def _refuse(self, ticket: Ticket, error: ShoalError, now_s: float) -> None:
        self.ended(ticket.name, now_s)
        if not ticket.demand.retry:
            self._allowances[ticket.demand.tenant][0].spend(-ticket.demand.prompt_tokens, now_s)
        self._refused[ticket.name] = error

    def _dequeue(self, ticket: Ticket, served: bool) -> None:
        tenant = ticket.demand.tenant
        self._lanes[self._waiting.pop(ticket).lane].remove(ticket, tenant, served)
        if not ticket.demand.retry:
            del self._new_of[tenant][ticket]
            if not self._new_of[tenant]:
                del self._new_of[tenant]

    def _place(self, ticket: Ticket, placement: Placement, now_s: float) -> None:
        self._dequeue(ticket, served=True)
        ticket.placement = placement
        self.fleet.workers[placement.decode].add(placement.decode_share, now_s)
        if placement.prefill is not None and placement.prefill_share is not None:
            self.fleet.workers[placement.prefill].add(placement.prefill_share, now_s)
        self._placer.remember(ticket, placement)
        if ticket.demand.suspect:
            self._suspect = ticket

    def _prefilled(self, ticket: Ticket, now_s: float) -> None:
        placement = ticket.placement
        if placement is None or ticket.prefilled_s is not None:
            return
        ticket.prefilled_s = now_s
        if worker := self.fleet.workers.get(placement.prefill or placement.decode):
            worker.remove(ticket.name, now_s)
            if placement.prefill is None:
                worker.add(replace(placement.decode_share, work_s=0), now_s)
        if self._suspect is ticket:
            self._suspect = None
