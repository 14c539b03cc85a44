"""The scheduler's record of what the pools have done: in all, and lately."""

from collections import deque
from dataclasses import asdict

from shoal.proto import worker_pb2 as pb
from shoal.services.capacity.step_stats import StepStats
from shoal.services.capacity.steps import DECODE, MIXED, kind_of
from shoal.services.capacity.usage import RECENT_S, Usage
from shoal.services.scheduler.core.scheduler import Scheduler


class Monitor:
    def __init__(self, core: Scheduler) -> None:
        self._core = core
        self._tallies = StepStats()
        self._usage = Usage()
        self._earlier = deque([Usage()])  # oldest first

    def hear(self, beat: pb.Heartbeat) -> None:
        self._tallies.add({kind: tally.sums for kind, tally in beat.steps.items()})
        self._usage.drafted_tokens += beat.drafted_tokens
        self._usage.accepted_tokens += beat.accepted_tokens

    def tick(self, now_s: float) -> None:
        usage = self._update(now_s)
        self._earlier.append(usage.copy())
        while self._earlier[1].elapsed_s <= usage.elapsed_s - RECENT_S:
            self._earlier.popleft()

    def describe(self, status: pb.ClusterStatus, now_s: float) -> None:
        usage = self._update(now_s)
        status.usage.update(asdict(usage))
        status.recent_usage.update(asdict(usage.since(self._earlier[0])))
        for kind, cost in self.step_costs().items():
            status.step_costs[kind].CopyFrom(cost)

    def step_costs(self) -> dict[str, pb.StepCost]:
        policy = self._core.policy
        depths = {
            kind_of("chunk", one): one.split or policy.layers for one in policy.recipes.values()
        }
        costs = self._tallies.fit(depths | {MIXED: policy.layers})
        return {kind: pb.StepCost(**asdict(cost)) for kind, cost in costs.items()}

    def _update(self, now_s: float) -> Usage:
        usage, seconds = self._usage, self._tallies.seconds()
        usage.advance(self._core, now_s - self._core.started_s - usage.elapsed_s)
        usage.decode_prompt_s = seconds.pop(MIXED, 0.0)
        usage.decode_busy_s = seconds.pop(DECODE, 0.0) + usage.decode_prompt_s
        usage.prefill_busy_s = sum(
            s for kind, s in seconds.items() if not kind.startswith("deepen")
        )
        usage.stream_s = self._tallies.stream_seconds()
        return usage
