"""The performance simulator: the real scheduler and prefix index, over timed workers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

from shoal.loadtest.generator.outcomes import Outcome
from shoal.loadtest.perf_sim.context import EventClock, TimedRequest
from shoal.loadtest.perf_sim.costs import Conditions, Layout
from shoal.loadtest.perf_sim.decode import TimedDecodeWorker
from shoal.loadtest.perf_sim.prefill import TimedPrefillWorker
from shoal.loadtest.perf_sim.script import Arrival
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

_SAMPLE_EVERY = 32  # arrivals, between samples of the workers' memory use


class Simulation:
    """Plays arrivals through one layout, and records each request's outcome."""

    scheduler_class = Scheduler

    def __init__(
        self, conditions: Conditions, layout: Layout, block_size: int, start_s: float = 0
    ) -> None:
        self.conditions = conditions
        self.layout = layout
        self.model = conditions.model(layout.chunk_tokens)
        self.block_size = block_size
        self.clock = EventClock(start_s)
        self.usage = Usage()
        self.scheduler = self.scheduler_class(self._policy(), "", start_s)
        self.outcomes: list[Outcome] = []
        self._start_s = start_s
        self._index = Holders()
        self._open_requests: dict[str, TimedRequest] = {}
        self._prefill_workers: dict[str, TimedPrefillWorker] = {}
        self._decode_workers: dict[str, TimedDecodeWorker] = {}
        self._links: dict[str, int | None] = {}  # by prefill worker; every decode worker has them
        self._shortest_handoff = conditions.shortest_handoff() or TOO_SLOW
        self._worker_numbers = count()
        for role in ROLES:
            for _ in range(layout.counts[role]):
                self.add_worker(role)

    @property
    def awaiting_first_token(self) -> int:
        return sum(request.outcome.ttft_s is None for request in self._open_requests.values())

    def play(self, arrivals: Iterable[Arrival]) -> None:
        """Submits each request at its time, and returns as soon as the last has arrived."""
        for at_s, planned, digests in arrivals:
            self.clock.run_until(at_s)
            if len(self.outcomes) % _SAMPLE_EVERY == 0:
                self._sample_usage()
            self._arrive(planned, digests)

    def run_until(self, end_s: float) -> None:
        self.clock.run_until(end_s)
        self._sample_usage()
        self.catch_up()

    def catch_up(self) -> None:
        """Brings open requests' outcomes, and the scheduler's count of tokens, up to now."""
        for worker in self._decode_workers.values():
            worker.update_outcomes()
        for request in self._open_requests.values():
            if request.outcome.ttft_s is None:
                request.outcome.total_s = self.clock.now_s - request.outcome.at_s
            else:
                self._report_tokens(request)

    def finish(self) -> None:
        """Runs until every request has ended."""
        while self._open_requests:
            self.clock.run_next()
        self._sample_usage()

    def add_worker(self, role: Role) -> str:
        name = f"{role} {next(self._worker_numbers)}"
        worker: TimedPrefillWorker | TimedDecodeWorker
        if role == "prefill":
            worker = self._prefill_workers[name] = TimedPrefillWorker(self, name)
            self._links[name] = self._shortest_handoff
        else:
            worker = self._decode_workers[name] = TimedDecodeWorker(self, name)
        info = WorkerInfo(name, role, {}, frozenset([self.layout.recipe]), worker.capacity_tokens)
        self.scheduler.join(info, self.clock.now_s)
        self.send_heartbeat(name)
        return name

    def send_heartbeat(self, name: str, draining: bool = False) -> None:
        costs, is_prefill = self.conditions.costs, name in self._prefill_workers
        recipe = costs.recipes[self.layout.recipe] if is_prefill else None
        pace = (recipe or EXACT).pace
        heartbeat = Heartbeat(
            {pace: costs.speed(recipe)}, (), {} if is_prefill else self._links, draining
        )
        self.scheduler.fleet.hear(name, heartbeat, self.clock.now_s)
        self._decide()

    def remove_worker(self, name: str) -> None:
        """Removes a worker, which must have drained."""
        self.scheduler.fleet.leave(name, self.clock.now_s)
        self._index.forget(name)
        for by_name in (self._prefill_workers, self._decode_workers, self._links):
            by_name.pop(name, None)

    def on_cache_change(self, worker: str, key: Key, change: int) -> None:
        self._index.update(worker, *(([key], ()) if change > 0 else ((), [key])))

    def on_first_token(self, request: TimedRequest) -> None:
        self._report_tokens(request)
        self._decide()

    def on_finish(self, request: TimedRequest) -> None:
        outcome = request.outcome
        in_time = outcome.total_s <= self.conditions.settings.request_timeout_s
        outcome.status = "ok" if in_time else "failed"
        self._report_tokens(request)
        self._close(request)
        self._decide()

    def on_preemption(self, request: TimedRequest) -> None:
        self._report_tokens(request)
        self._close(request)
        request.outcome.retries += 1
        request.placement_request = replace(
            request.placement_request, answer_tokens=request.max_tokens, retry=True
        )
        self._submit(request)

    def _arrive(self, planned: PlannedCall, digests: Sequence[bytes]) -> None:
        outcome = Outcome(self.clock.now_s, planned.prompt_tokens, planned.tenant, cached_tokens=0)
        placement_request = PlacementRequest(
            "",
            planned.prompt_tokens,
            min(planned.output_tokens, GROWTH_TOKENS),
            (self.layout.recipe,),
            landmarks(digests, self.block_size) if digests else {},
            self.conditions.settings.request_timeout_s,
        )
        self.outcomes.append(outcome)
        self._submit(TimedRequest(outcome, planned.output_tokens, digests, placement_request))

    def _submit(self, request: TimedRequest) -> None:
        digests = request.placement_request.landmarks
        overlap = overlaps(digests, self._index.find(digests.values())) if digests else {}
        try:
            request.ticket = self.scheduler.submit(
                request.placement_request, overlap, self.clock.now_s
            )
        except ShoalError:
            request.outcome.status = "refused"
            return
        self._open_requests[request.ticket] = request
        self._decide()

    def _decide(self) -> None:
        if not self.scheduler.waiting:
            return
        for name, decision in self.scheduler.decide(self.clock.now_s).items():
            request = self._open_requests[name]
            assert not isinstance(decision, ShoalError)  # which takes a second tenant
            request.outcome.recipe = decision.recipe
            source = self._prefill_workers.get(decision.prefill or "")
            self._decode_workers[decision.decode].submit(request, source)

    def _report_tokens(self, request: TimedRequest) -> None:
        reported, request.reported_tokens = request.reported_tokens, request.outcome.output_tokens
        if request.reported_tokens > reported:
            self.scheduler.answered(
                request.ticket, request.reported_tokens - reported, self.clock.now_s
            )

    def _close(self, request: TimedRequest) -> None:
        self.scheduler.ended(request.ticket, self.clock.now_s)
        del self._open_requests[request.ticket]

    def _sample_usage(self) -> None:
        self.usage.advance(self.scheduler, self.clock.now_s - self._start_s - self.usage.elapsed_s)

    def _policy(self) -> SchedulerPolicy:
        settings, recipe = self.conditions.settings, self.layout.recipe
        return SchedulerPolicy(
            traits={},
            recipes=self.model.recipes,
            tenants={"": Tenant("", Tier((recipe,), recipe))},
            layers=self.conditions.costs.layers,
            chunk_tokens=self.layout.chunk_tokens,
            short_prompt_tokens=settings.short_prompt_tokens,
            max_batch=self.model.max_batch,
            max_requests=settings.max_requests,
            has_prefill_pool=False,  # so that nothing waits for workers to join, as none are late
            heartbeat_timeout_s=settings.heartbeat_timeout_s,
            recovery_s=settings.recovery_s,
            always_hand_off=settings.handoff == "always",
        )
