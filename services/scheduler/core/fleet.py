"""Tracks the scheduler's workers: whether they are alive, and what they have to do."""

import math
from collections.abc import Mapping

from shoal.services.infra.errors import ShoalError
from shoal.services.scheduler.core.costs import PrefillSpeed
from shoal.services.scheduler.core.messages import (
    Heartbeat,
    Role,
    SchedulerPolicy,
    WorkerInfo,
    WorkerLoad,
)

SIZES = 4
"""Prompts fall into so many size classes. The first fits a chunk, and each next is 4 times it."""

_STREAM_TOKENS = 256  # what one more stream weighs on a decode worker, besides its cache
_SPEED_SMOOTHING = 0.25  # the weight of each report in the pool's speed


class WorkerState:
    """The scheduler's view of one worker, with the sums of its requests' loads."""

    def __init__(self, member: WorkerInfo, now_s: float, written_tokens: int) -> None:
        self.name = member.name
        self.member = member
        self.heard_s = now_s
        self.draining = False
        self.links: Mapping[str, int | None] = {}  # of a decode worker
        self.shortest_handoff = math.inf  # the shortest prompt worth a prefill worker's best link
        self.written_tokens = written_tokens  # ever computed, and so put in its cache
        self.progress_s = now_s  # when it last began or ended some work
        self.shares: dict[str, WorkerLoad] = {}
        self.tokens = 0
        self.work_s = 0.0
        self.load = 0  # of a decode worker, in tokens
        self.requests_by_size = [0] * SIZES
        self.tokens_by_size = [0] * SIZES

    def add(self, share: WorkerLoad, now_s: float) -> None:
        if not self.shares:
            self.progress_s = now_s
        self.shares[share.request] = share
        self.written_tokens += share.tokens
        self._count(share, +1)

    def remove(self, request: str, now_s: float) -> None:
        if share := self.shares.pop(request, None):
            self.progress_s = now_s
            self._count(share, -1)

    def _count(self, share: WorkerLoad, sign: int) -> None:
        self.tokens += sign * share.tokens
        self.load += sign * (share.tokens + _STREAM_TOKENS)
        self.work_s = self.work_s + sign * share.work_s if self.shares else 0.0
        self.requests_by_size[share.size] += sign
        self.tokens_by_size[share.size] += sign * share.tokens


class Fleet:
    """All the workers. Each is ready, then silent after half the heartbeat timeout, then gone."""

    def __init__(self, policy: SchedulerPolicy, epoch: str, now_s: float) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.speeds: dict[tuple[Role, str], PrefillSpeed] = {}  # by role and pace
        self.most_decodes = 1  # that have been members at once
        self._policy = policy
        self._epoch = epoch
        self._started_s = now_s
        self._lost_s: dict[Role, float] = {}
        self._silent: set[str] = set()
        self._ready: dict[Role, list[WorkerState]] | None = None

    def join(self, member: WorkerInfo, now_s: float) -> None:
        """Adds a worker, which is ready from its first heartbeat, unless its traits differ."""
        for trait, expected in self._policy.traits.items():
            if (actual := member.traits.get(trait)) != expected:
                raise ShoalError(
                    f"{trait}: a {member.role} worker has {actual}, and the service has {expected}"
                )
        peers = [w for w in self.workers.values() if w.member.role == member.role]
        written = min((peer.written_tokens for peer in peers), default=0)
        self.workers[member.name] = WorkerState(member, now_s, written)
        self._silent.add(member.name)
        self._ready = None
        self.most_decodes = max(self.most_decodes, self.count("decode"))

    def hear(self, name: str, beat: Heartbeat, now_s: float) -> None:
        """Takes a worker's heartbeat."""
        worker = self.workers[name]
        if name in self._silent or (worker.draining, worker.links) != (beat.draining, beat.links):
            self._silent.discard(name)
            self._ready = None
        worker.heard_s, worker.draining, worker.links = now_s, beat.draining, beat.links
        for pace, speed in beat.speeds.items():
            key = worker.member.role, pace
            self.speeds[key] = self.speeds.get(key, speed).toward(speed, _SPEED_SMOOTHING)
        # What an earlier scheduler placed, we know of only from the worker.
        inherited = {s.request: s for s in beat.shares if not s.request.startswith(self._epoch)}
        for request in list(worker.shares):
            if inherited.pop(request, None) is None and not request.startswith(self._epoch):
                worker.remove(request, now_s)
        for share in inherited.values():
            worker.add(share, now_s)

    def leave(self, name: str, now_s: float) -> None:
        if worker := self.workers.pop(name, None):
            self._lost_s[worker.member.role] = now_s
            self._silent.discard(name)
            self._ready = None

    def check(self, now_s: float) -> list[str]:
        """Removes the workers that have been silent for too long, and returns their names."""
        timeout_s = self._policy.heartbeat_timeout_s
        gone = [name for name, w in self.workers.items() if now_s - w.heard_s > timeout_s]
        for name in gone:
            self.leave(name, now_s)
        silent = {name for name, w in self.workers.items() if now_s - w.heard_s > timeout_s / 2}
        if not silent <= self._silent:
            self._silent |= silent
            self._ready = None
        return gone

    def count(self, role: Role) -> int:
        return sum(worker.member.role == role for worker in self.workers.values())

    def ready(self, role: Role) -> list[WorkerState]:
        """Returns the workers that can take new work. The caller must not change the list."""
        if self._ready is None:
            self._ready = self._find_ready()
        return self._ready[role]

    def settling(self, role: Role, now_s: float) -> bool:
        """Says whether the scheduler is so new that live workers may not have joined yet."""
        is_new = now_s < self._started_s + self._policy.heartbeat_timeout_s
        return is_new and role not in self._lost_s

    def expects(self, role: Role, now_s: float) -> bool:
        """Says whether a worker that is not ready now may well be so soon."""
        since_s = now_s - self._lost_s.get(role, self._started_s)
        unready = self.count(role) > len(self.ready(role))
        return unready or since_s < self._policy.recovery_s or self.settling(role, now_s)

    def _find_ready(self) -> dict[Role, list[WorkerState]]:
        ready: dict[Role, list[WorkerState]] = {"prefill": [], "decode": []}
        for name, worker in self.workers.items():
            if name not in self._silent and not worker.draining:
                ready[worker.member.role].append(worker)
        for prefill in ready["prefill"]:
            lengths = (decode.links.get(prefill.name, 0) for decode in ready["decode"])
            prefill.shortest_handoff = min((n for n in lengths if n is not None), default=math.inf)
        return ready
