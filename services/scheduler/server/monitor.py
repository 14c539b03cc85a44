"""Records what the pools have done, both since the start and lately."""

from collections import deque
from dataclasses import asdict

from shoal.proto import worker_pb2 as pb
from shoal.services.capacity.step_stats import StepStats
from shoal.services.capacity.steps import DECODE, MIXED, kind_of
from shoal.services.capacity.usage import RECENT_S, Usage
from shoal.services.scheduler.core.scheduler import Scheduler


class Monitor:
    """Adds up the workers' steps and the queue's waits, for the status and the autoscaler."""

    def __init__(self, core: Scheduler) -> None:
        self._core = core
        self._step_stats = StepStats()
        self._usage = Usage()
        self._snapshots = deque([Usage()])  # oldest first

    def on_heartbeat(self, beat: pb.Heartbeat) -> None:
        self._step_stats.add({kind: stats.sums for kind, stats in beat.steps.items()})
        self._usage.drafted_tokens += beat.drafted_tokens
        self._usage.accepted_tokens += beat.accepted_tokens

    def tick(self, now_s: float) -> None:
        """Takes a snapshot, against which the recent usage is later measured."""
        usage = self._update(now_s)
        self._snapshots.append(usage.copy())
        while self._snapshots[1].elapsed_s <= usage.elapsed_s - RECENT_S:
            self._snapshots.popleft()

    def describe(self, status: pb.ClusterStatus, now_s: float) -> None:
        """Writes the usage and the step costs into the status."""
        usage = self._update(now_s)
        status.usage.update(asdict(usage))
        status.recent_usage.update(asdict(usage.since(self._snapshots[0])))
        for kind, cost in self.step_costs().items():
            status.step_costs[kind].CopyFrom(cost)

    def step_costs(self) -> dict[str, pb.StepCost]:
        """Returns a cost model for each kind of step, fitted to the workers' timings."""
        policy = self._core.policy
        depths = {
            kind_of("chunk", recipe): recipe.split or policy.layers
            for recipe in policy.recipes.values()
        }
        costs = self._step_stats.fit(depths | {MIXED: policy.layers})
        return {kind: pb.StepCost(**asdict(cost)) for kind, cost in costs.items()}

    def _update(self, now_s: float) -> Usage:
        usage, seconds = self._usage, self._step_stats.seconds()
        usage.advance(self._core, now_s - self._core.started_s - usage.elapsed_s)
        usage.decode_prompt_s = seconds.pop(MIXED, 0.0)
        usage.decode_busy_s = seconds.pop(DECODE, 0.0) + usage.decode_prompt_s
        usage.prefill_busy_s = sum(
            s for kind, s in seconds.items() if not kind.startswith("deepen")
        )
        usage.stream_s = self._step_stats.stream_seconds()
        return usage
