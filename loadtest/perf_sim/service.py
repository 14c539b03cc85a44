"""A simulated service: the production scheduler and index, with workers that only take time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

from shoal.loadtest.generator.outcomes import Outcome
from shoal.loadtest.perf_sim.costs import Conditions, Layout
from shoal.loadtest.perf_sim.decode import DecodeWorker
from shoal.loadtest.perf_sim.parts import Call, Clock
from shoal.loadtest.perf_sim.prefill import PrefillWorker
from shoal.loadtest.perf_sim.scripts import Arrival
from shoal.loadtest.traffic.planned import PlannedCall
from shoal.services.capacity.usage import Usage
from shoal.services.infra.errors import ShoalError
from shoal.services.kv_cache.keys import Key, landmarks, overlaps
from shoal.services.recipes.recipe import EXACT
from shoal.services.scheduler.core.attempts import GROWTH_TOKENS
from shoal.services.scheduler.core.messages import (
    ROLES,
    TOO_SLOW,
    Heartbeat,
    PlacementRequest,
    Role,
    SchedulerPolicy,
    WorkerInfo,
)
from shoal.services.scheduler.core.scheduler import Scheduler
from shoal.services.scheduler.core.tenants import Tenant, Tier
from shoal.services.scheduler.index.in_process import Holders

_SAMPLE_EVERY = 32  # arrivals, between looks at the fleet


class Simulation:
    scheduler_class = Scheduler

    def __init__(
        self, conditions: Conditions, layout: Layout, block_size: int, start_s: float = 0
    ) -> None:
        self.conditions = conditions
        self.layout = layout
        self.model = conditions.model(layout.chunk_tokens)
        self.block_size = block_size
        self.clock = Clock(start_s)
        self.usage = Usage()
        self.core = self.scheduler_class(self._policy(), "", start_s)
        self.outcomes: list[Outcome] = []
        self._start_s = start_s
        self._index = Holders()
        self._calls: dict[str, Call] = {}
        self._prefills: dict[str, PrefillWorker] = {}
        self._decodes: dict[str, DecodeWorker] = {}
        self._links: dict[str, int | None] = {}  # every decode worker's
        self._shortest = conditions.shortest_handoff() or TOO_SLOW
        self._names = count()
        for role in ROLES:
            for _ in range(layout.counts[role]):
                self.add_worker(role)

    @property
    def before_first_token(self) -> int:
        return sum(call.outcome.ttft_s is None for call in self._calls.values())

    def play(self, arrivals: Iterable[Arrival]) -> None:
        for at_s, request, digests in arrivals:
            self.clock.run_until(at_s)
            if len(self.outcomes) % _SAMPLE_EVERY == 0:
                self._sample()
            self._arrive(request, digests)

    def run_until(self, end_s: float) -> None:
        self.clock.run_until(end_s)
        self._sample()
        self.catch_up()

    def catch_up(self) -> None:
        """Brings open requests' outcomes, and the scheduler's count of tokens, up to now."""
        for worker in self._decodes.values():
            worker.note_progress()
        for call in self._calls.values():
            if call.outcome.ttft_s is None:
                call.outcome.total_s = self.clock.now_s - call.outcome.at_s
            else:
                self._tell_tokens(call)

    def finish(self) -> None:
        """Until every request has ended."""
        while self._calls:
            self.clock.run_next()
        self._sample()

    def add_worker(self, role: Role) -> str:
        name = f"{role} {next(self._names)}"
        worker: PrefillWorker | DecodeWorker
        if role == "prefill":
            worker = self._prefills[name] = PrefillWorker(self, name)
            self._links[name] = self._shortest
        else:
            worker = self._decodes[name] = DecodeWorker(self, name)
        member = WorkerInfo(name, role, {}, frozenset([self.layout.recipe]), worker.capacity_tokens)
        self.core.join(member, self.clock.now_s)
        self.tell_of(name)
        return name

    def tell_of(self, name: str, draining: bool = False) -> None:
        costs, is_prefill = self.conditions.costs, name in self._prefills
        recipe = costs.recipes[self.layout.recipe] if is_prefill else None
        pace = (recipe or EXACT).pace
        beat = Heartbeat(
            {pace: costs.speed(recipe)}, (), {} if is_prefill else self._links, draining
        )
        self.core.fleet.hear(name, beat, self.clock.now_s)
        self._decide()

    def remove_worker(self, name: str) -> None:
        """It must have drained."""
        self.core.fleet.leave(name, self.clock.now_s)
        self._index.forget(name)
        for known in (self._prefills, self._decodes, self._links):
            known.pop(name, None)

    def notice(self, worker: str, key: Key, change: int) -> None:
        self._index.update(worker, *(([key], ()) if change > 0 else ((), [key])))

    def began(self, call: Call) -> None:
        self._tell_tokens(call)
        self._decide()

    def ended(self, call: Call) -> None:
        outcome = call.outcome
        in_time = outcome.total_s <= self.conditions.settings.request_timeout_s
        outcome.status = "ok" if in_time else "failed"
        self._tell_tokens(call)
        self._close(call)
        self._decide()

    def preempted(self, call: Call) -> None:
        self._tell_tokens(call)
        self._close(call)
        call.outcome.retries += 1
        call.demand = replace(call.demand, answer_tokens=call.wanted_tokens, retry=True)
        self._submit(call)

    def _arrive(self, request: PlannedCall, digests: Sequence[bytes]) -> None:
        outcome = Outcome(self.clock.now_s, request.prompt_tokens, request.tenant, cached_tokens=0)
        demand = PlacementRequest(
            "",
            request.prompt_tokens,
            min(request.output_tokens, GROWTH_TOKENS),
            (self.layout.recipe,),
            landmarks(digests, self.block_size) if digests else {},
            self.conditions.settings.request_timeout_s,
        )
        self.outcomes.append(outcome)
        self._submit(Call(outcome, request.output_tokens, digests, demand))

    def _submit(self, call: Call) -> None:
        marks = call.demand.landmarks
        overlap = overlaps(marks, self._index.find(marks.values())) if marks else {}
        try:
            call.ticket = self.core.submit(call.demand, overlap, self.clock.now_s)
        except ShoalError:
            call.outcome.status = "refused"
            return
        self._calls[call.ticket] = call
        self._decide()

    def _decide(self) -> None:
        for name, decision in (
            self.core.decide(self.clock.now_s).items() if self.core.waiting else ()
        ):
            call = self._calls[name]
            assert not isinstance(decision, ShoalError)  # which only befalls a second tenant
            call.outcome.recipe = decision.recipe
            self._decodes[decision.decode].take(call, self._prefills.get(decision.prefill or ""))

    def _tell_tokens(self, call: Call) -> None:
        told, call.told_tokens = call.told_tokens, call.outcome.output_tokens
        if call.told_tokens > told:
            self.core.answered(call.ticket, call.told_tokens - told, self.clock.now_s)

    def _close(self, call: Call) -> None:
        self.core.ended(call.ticket, self.clock.now_s)
        del self._calls[call.ticket]

    def _sample(self) -> None:
        self.usage.advance(self.core, self.clock.now_s - self._start_s - self.usage.elapsed_s)

    def _policy(self) -> SchedulerPolicy:
        settings, recipe = self.conditions.settings, self.layout.recipe
        return SchedulerPolicy(
            traits={},
            recipes=self.model.recipes,
            tenants={"": Tenant("", Tier((recipe,), recipe))},
            layers=self.conditions.costs.layers,
            chunk_tokens=self.layout.chunk_tokens,
            short_prompt_tokens=settings.short_prompt_tokens,
            max_batch=settings.max_batch,
            max_requests=settings.max_requests,
            has_prefill_pool=False,  # so that nothing waits for workers to join, as none are late
            heartbeat_timeout_s=settings.heartbeat_timeout_s,
            recovery_s=settings.recovery_s,
        )
