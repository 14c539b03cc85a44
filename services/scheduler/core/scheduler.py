"""Admits requests, queues them fairly, and places them as workers have room.

Call `decide` after every other call, and `check` several times in each heartbeat timeout.
"""

from collections import OrderedDict, defaultdict, deque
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
    Ticket,
    WorkerInfo,
)
from shoal.services.scheduler.core.placement import PlacementEstimate, Placer, Wait
from shoal.services.scheduler.core.quarantine import Quarantine
from shoal.services.scheduler.core.quotas import TenantQuota
from shoal.services.scheduler.core.tenants import Tier

NO_DECODE_WORKER = "no decode worker is running"
HISTORY = 10_000
_RETRY_HEAD_START_S = 60


@dataclass(frozen=True)
class _Lane:
    """A queue's key. Requests that wait for different things do not hold one another up."""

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


class Scheduler:
    """The scheduler's state machine. It does no I/O, and is told the time."""

    def __init__(self, policy: SchedulerPolicy, epoch: str, now_s: float) -> None:
        """`epoch` must differ each time that the scheduler starts."""
        self.fleet = Fleet(policy, epoch, now_s)
        self.fidelity = AuditLedger([name for name in policy.recipes if name != "exact"])
        self.tickets: dict[str, Ticket] = {}
        self.history: deque[Ticket] = deque(maxlen=HISTORY)  # first attempts, as admitted
        self.answered_tokens = 0
        self.tokens_at_ends = deque([0], maxlen=HISTORY)  # its value as each answer ended
        self.started_s = now_s
        self.waited_s = dict.fromkeys(Wait, 0.0)  # over all requests
        self.prefill_queue_s = 0.0  # in which any request waited for a prefill worker
        self._blocked: list[tuple[Wait, int]] = []  # so many requests, since the last decision
        self._decided_s = now_s
        self.policy = policy
        self._epoch = epoch
        self._quarantine = Quarantine(self.fleet, policy.recovery_s)
        self._placer = Placer(policy, self.fleet, self._quarantine)
        self._admitted = 0
        self._lanes: defaultdict[_Lane, FairQueue[Ticket]] = defaultdict(FairQueue)
        self._waiting: dict[Ticket, _Waiting] = {}
        self._held: dict[Ticket, None] = {}  # waiting outside their lanes, for the quarantine
        self._first_attempts: dict[str, OrderedDict[Ticket, None]] = {}  # waiting, by tenant
        self._decisions: dict[str, Placement | ShoalError] = {}  # for `decide` to return
        self._quotas: dict[str, TenantQuota] = {}  # by tenant
        for name, tenant in policy.tenants.items():
            self.set_tier(name, tenant.tier, now_s)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def waiting_for(self, cause: Wait) -> int:
        """Counts the requests that lacked this at the last decision."""
        return sum(count for lacked, count in self._blocked if lacked is cause)

    def replaced_defaults(self) -> dict[str, str]:
        """Returns a sentence on each tier's default recipe that the audit has had replaced."""
        notes: dict[str, str] = {}
        in_use = (quota.tier for quota in self._quotas.values())
        for tier in dict.fromkeys([*self.policy.tiers.values(), *in_use]):
            recipe = tier.default_recipe
            if safer := self.fidelity.replacement(recipe, tier.recipes):
                notes.setdefault(recipe, self.fidelity.explain(recipe, safer))
        return notes

    def set_tier(self, tenant: str, tier: Tier, now_s: float) -> None:
        """Sets a tenant's tier. One that is new, or has changed tier, starts with a full quota."""
        if tenant not in self._quotas:
            self._quotas[tenant] = TenantQuota(tier, now_s)
        elif self._quotas[tenant].tier != tier:
            self._quotas[tenant].set_tier(tier, now_s)

    def join(self, member: WorkerInfo, now_s: float) -> None:
        """Adds a worker. One that was only cut off gets back the load that was placed on it."""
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

    def submit(self, request: PlacementRequest, overlap: Overlap, now_s: float) -> str:
        """Refuses the request now, or returns the name under which it will be decided."""
        self._admitted += 1
        note = ""
        if safer := self._replacement(request):
            note = self.fidelity.explain(request.recipes[0], safer)
            request = replace(request, recipes=(safer,))
        ticket = Ticket(f"{self._epoch}-{self._admitted}", request, overlap, now_s)
        if error := self._quarantine.refusal(ticket, now_s):
            raise error
        plan, wait_s = self._plan(ticket, now_s)
        if not request.retry:
            self._admit(request, wait_s, now_s)
            self._first_attempts.setdefault(request.tenant, OrderedDict())[ticket] = None
            ticket.local = plan.local
            self.history.append(ticket)
        short = request.prompt_tokens <= self.policy.short_prompt_tokens
        lane = _Lane(short, plan.local, plan.size, request.retry, request.insist, request.suspect)
        self._waiting[ticket] = _Waiting(plan, lane, note)
        if self._quarantine.holds(ticket):
            self._held[ticket] = None
        else:
            self._enqueue(ticket)
        self.tickets[ticket.name] = ticket
        self._quotas[request.tenant].open(ticket.name, request, now_s)
        return ticket.name

    def answered(self, name: str, tokens: int, now_s: float) -> None:
        """Counts more tokens of an answer. The first show that its prefill is over."""
        if ticket := self.tickets.get(name):
            self._quotas[ticket.request.tenant].charge_output(name, tokens, now_s)
            self._quarantine.answered(ticket)
            self.answered_tokens += tokens
            ticket.answered_tokens += tokens
            self._prefilled(ticket, now_s)

    def extend(self, name: str, tokens: int, now_s: float) -> None:
        """Lets an answer run so many tokens longer, or raises OverloadedError."""
        if ticket := self.tickets.get(name):
            self._quotas[ticket.request.tenant].extend(name, tokens, now_s)

    def ended(self, name: str, now_s: float) -> None:
        """Forgets an attempt, however it ended, and whether or not it was placed."""
        self._decisions.pop(name, None)
        ticket = self.tickets.pop(name, None)
        if ticket is None:
            return
        self._quotas[ticket.request.tenant].close(name)
        self._quarantine.ended(ticket, now_s)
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
        """Removes silent workers and returns their names. Refuses requests that none can serve."""
        gone = self.fleet.check(now_s)
        if not self.fleet.ready("decode") and not self.fleet.expects("decode", now_s):
            for ticket in list(self._waiting):
                self._refuse(ticket, UnavailableError(NO_DECODE_WORKER), now_s)
        return gone

    def decide(self, now_s: float) -> dict[str, Placement | ShoalError]:
        """Places every waiting request that can be. Returns what was decided, by their names."""
        self._count_waiting(now_s)
        self._quarantine.review(now_s)
        self._decide_held(now_s)
        self._decide_lanes(now_s)
        decisions, self._decisions = self._decisions, {}
        return decisions

    def _decide_held(self, now_s: float) -> None:
        """Gives isolated requests the first choice, since a worker is idle only for a moment."""
        quarantine = self._quarantine
        for ticket in list(self._held):
            if error := quarantine.refusal(ticket, now_s):
                self._refuse(ticket, error, now_s)
            elif not quarantine.holds(ticket):
                del self._held[ticket]
                self._enqueue(ticket)
            elif not quarantine.is_on_trial(ticket):
                choice = self._placer.choose(ticket, self._waiting[ticket].plan, now_s)
                if isinstance(choice, Wait):
                    quarantine.set_aside_for(ticket)
                else:
                    self._place(ticket, choice, now_s)

    def _decide_lanes(self, now_s: float) -> None:
        heads = {lane: queue.head() for lane, queue in self._lanes.items() if queue}
        starved: list[_Waiting] = []
        while heads:
            lane = max(heads, key=lambda lane: self._urgency(heads[lane], now_s))
            ticket, queue = heads.pop(lane), self._lanes[lane]
            waiting = self._waiting[ticket]
            if self._quarantine.holds(ticket):
                queue.remove(ticket, ticket.request.tenant, served=False)
                self._held[ticket] = None
            elif isinstance(choice := self._placer.choose(ticket, waiting.plan, now_s), Wait):
                self._blocked.append((choice, len(queue)))
                if choice is Wait.FOR_PREFILL or (lane.suspect and self._quarantine.has_trials):
                    continue
                if waiting.passed_tokens > ticket.request.prompt_tokens:
                    self._blocked += [(choice, len(self._lanes[other])) for other in heads]
                    break  # or small requests could keep a large one out for ever
                starved.append(waiting)
                continue
            else:
                self._place(ticket, choice, now_s)
                for passed in starved:
                    passed.passed_tokens += choice.decode_share.tokens
            if queue:
                heads[lane] = queue.head()

    def _count_waiting(self, now_s: float) -> None:
        for cause, count in self._blocked:
            self.waited_s[cause] += count * (now_s - self._decided_s)
        if self.waiting_for(Wait.FOR_PREFILL):
            self.prefill_queue_s += now_s - self._decided_s
        self._blocked, self._decided_s = [], now_s

    def _tier(self, request: PlacementRequest) -> Tier:
        return self._quotas[request.tenant].tier

    def _replacement(self, request: PlacementRequest) -> str | None:
        """Returns a safer recipe, if the audit calls for one. A retry has to keep its own."""
        tier = self._tier(request)
        if request.retry or tuple(request.recipes) != (tier.default_recipe,):
            return None
        if not request.has_images:
            return self.fidelity.replacement(tier.default_recipe, tier.recipes)
        # Only a prefill worker reads images, so it must have the recipe and run all of them.
        able = [name for name in tier.recipes if not self.policy.recipes[name].is_thin]
        safer = self.fidelity.replacement(tier.default_recipe, able)
        offered = (safer in worker.member.recipes for worker in self.fleet.ready("prefill"))
        return safer if any(offered) else None

    def _urgency(self, ticket: Ticket, now_s: float) -> float:
        waited_s = now_s - ticket.arrived_s + ticket.request.retry * _RETRY_HEAD_START_S
        return (waited_s + 1) * self._tier(ticket.request).weight

    def _plan(self, ticket: Ticket, now_s: float) -> tuple[PlacementEstimate, float]:
        """Returns the most exact recipe that meets the target, else the quickest, and its wait."""
        request, tier = ticket.request, self._tier(ticket.request)
        target_s = min(tier.ttft_target_s or request.timeout_s, request.timeout_s)
        options = []
        for recipe in request.recipes:
            plan = self._placer.estimate(ticket, recipe, now_s)
            queued_s = sum(
                queue.work_ahead_s(request.tenant, tier.weight, plan.work_s)
                for lane, queue in self._lanes.items()
                if lane.local == plan.local and lane.size <= plan.size
            )
            wait_s = plan.wait_s + queued_s / plan.workers
            if wait_s + plan.work_s <= target_s:
                return plan, wait_s
            options.append((plan, wait_s))
        return min(options, key=lambda option: option[0].work_s + option[1])

    def _admit(self, request: PlacementRequest, wait_s: float, now_s: float) -> None:
        fleet = self.fleet
        if not fleet.ready("decode") and not fleet.settling("decode", now_s):
            raise UnavailableError(NO_DECODE_WORKER)
        self._quotas[request.tenant].require(request, now_s)
        if wait_s > request.timeout_s:
            raise OverloadedError(
                f"the service is overloaded: the request would wait about {wait_s:.1f} s, "
                f"and its deadline is in {request.timeout_s:.1f} s",
                retry_after_s=wait_s - request.timeout_s,
            )
        if len(self.tickets) >= self.policy.max_requests * max(fleet.count("decode"), 1):
            self._evict_or_refuse(request, now_s)

    def _evict_or_refuse(self, request: PlacementRequest, now_s: float) -> None:
        """Refuses a request of whichever tenant is furthest over its share of a full queue."""

        def weighted_count(tenant: str, more: int = 0) -> float:
            weight = self._quotas[tenant].tier.weight
            return (len(self._first_attempts.get(tenant, ())) + more) / weight

        full = OverloadedError(
            f"the queue is full: there are {self.policy.max_requests} requests "
            "for each decode worker"
        )
        worst = max(self._first_attempts, key=weighted_count, default=request.tenant)
        if weighted_count(worst) <= weighted_count(request.tenant, more=1):
            raise full
        self._refuse(next(reversed(self._first_attempts[worst])), full, now_s)

    def _refuse(self, ticket: Ticket, error: ShoalError, now_s: float) -> None:
        self.ended(ticket.name, now_s)
        if not ticket.request.retry:
            self._quotas[ticket.request.tenant].refund_prompt(ticket.request, now_s)
        self._decisions[ticket.name] = error

    def _enqueue(self, ticket: Ticket) -> None:
        waiting, weight = self._waiting[ticket], self._tier(ticket.request).weight
        self._lanes[waiting.lane].add(ticket, ticket.request.tenant, weight, waiting.plan.work_s)

    def _dequeue(self, ticket: Ticket, served: bool) -> None:
        tenant, lane = ticket.request.tenant, self._waiting.pop(ticket).lane
        if ticket in self._held:
            del self._held[ticket]
        else:
            self._lanes[lane].remove(ticket, tenant, served)
        if not ticket.request.retry:
            del self._first_attempts[tenant][ticket]
            if not self._first_attempts[tenant]:
                del self._first_attempts[tenant]

    def _place(self, ticket: Ticket, placement: Placement, now_s: float) -> None:
        self._decisions[ticket.name] = replace(placement, note=self._waiting[ticket].note)
        self._dequeue(ticket, served=True)
        ticket.placement = placement
        names = filter(None, (placement.decode, placement.prefill))
        self._quarantine.placed(ticket, [self.fleet.workers[name] for name in names])
        self.fleet.workers[placement.decode].add(placement.decode_share, now_s)
        if placement.prefill is not None and placement.prefill_share is not None:
            self.fleet.workers[placement.prefill].add(placement.prefill_share, now_s)
        self._placer.remember(ticket, placement)

    def _prefilled(self, ticket: Ticket, now_s: float) -> None:
        placement = ticket.placement
        if placement is None or ticket.prefilled_s is not None:
            return
        ticket.prefilled_s = now_s
        if worker := self.fleet.workers.get(placement.prefill or placement.decode):
            worker.remove(ticket.name, now_s)
            if placement.prefill is None:
                worker.add(replace(placement.decode_share, work_s=0), now_s)
