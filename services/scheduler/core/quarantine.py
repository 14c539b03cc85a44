"""Finds the request that crashes workers, among all those that were running when one died.

Any request whose last attempt failed is a suspect, and its next attempt is a trial, which a new
token passes. A worker runs one trial at a time, so a death during a trial points at one request.

    suspect ─ trial beside others ─┬─ a token: cleared
                                   └─ the worker dies: isolated
    isolated ─ trial on an idle worker ─┬─ a token: cleared
                                        └─ that worker dies: refused

Verdicts are kept by fingerprint, so they also hold for a copy that a client sends again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.services.infra.errors import InvalidRequestError, ShoalError, UnavailableError
from shoal.services.scheduler.core.fleet import Fleet, WorkerState
from shoal.services.scheduler.core.messages import Role, Ticket

VERDICT_S = 600
"""A request stays isolated, or refused, for this long after it last crashed a worker."""


@dataclass
class _Trial:
    ticket: Ticket
    workers: Sequence[WorkerState]
    exclusive: Sequence[WorkerState]  # those of them that it has to itself
    ended_s: float | None = None  # set if its attempt has ended without a token


@dataclass(frozen=True)
class _Verdict:
    crashed_roles: frozenset[Role]
    is_refused: bool
    expires_s: float


def _key(ticket: Ticket) -> bytes:
    return ticket.request.fingerprint or ticket.name.encode()


class Quarantine:
    """Tracks trials and verdicts, and says which workers a request may use because of them."""

    def __init__(self, fleet: Fleet, patience_s: float) -> None:
        """An isolated request waits up to `patience_s` for an idle worker."""
        self._fleet = fleet
        self._patience_s = patience_s
        self._trials: dict[bytes, _Trial] = {}  # these two are by fingerprint
        self._verdicts: dict[bytes, _Verdict] = {}
        self._set_aside: list[WorkerState] = []  # for isolated requests, until the next review

    @property
    def has_trials(self) -> bool:
        return bool(self._trials)

    def holds(self, ticket: Ticket) -> bool:
        """Says whether the request must wait outside the queue, where it holds up no other."""
        return _key(ticket) in self._trials or _key(ticket) in self._verdicts

    def is_on_trial(self, ticket: Ticket) -> bool:
        """Says whether another attempt with the request's fingerprint awaits its verdict."""
        return _key(ticket) in self._trials

    def refusal(self, ticket: Ticket, now_s: float) -> ShoalError | None:
        """Returns the error that must end a request which has not been placed, if any must."""
        if (verdict := self._verdicts.get(_key(ticket))) is None:
            return None
        if verdict.is_refused:
            return InvalidRequestError(
                "request: it crashed a worker that was running nothing else, so it is refused "
                f"for {VERDICT_S // 60} minutes"
            )
        if now_s - ticket.arrived_s > self._patience_s and not self.is_on_trial(ticket):
            return UnavailableError(
                "workers died twice while serving this request, and none was idle to try it alone"
            )
        return None

    def usable(
        self, ticket: Ticket, workers: list[WorkerState], is_local: bool = False
    ) -> list[WorkerState]:
        """Returns those of the workers that the request may use, to prefill too if `is_local`."""
        request, verdict = ticket.request, self._verdicts.get(_key(ticket))
        if not (self._trials or self._verdicts or request.suspect):
            return workers
        closed = set(self._set_aside)
        for trial in self._trials.values():
            closed.update(trial.workers if request.suspect or verdict else trial.exclusive)

        def is_usable(worker: WorkerState) -> bool:
            has_failed_it = request.suspect and worker.name in request.avoid
            if has_failed_it and worker.heard_s <= ticket.arrived_s:
                return False  # it may be dead already, which would be held against the trial
            if verdict and (is_local or worker.member.role in verdict.crashed_roles):
                return not worker.shares
            return True

        return [worker for worker in workers if worker not in closed and is_usable(worker)]

    def set_aside_for(self, ticket: Ticket) -> None:
        """Keeps idle workers for an isolated request that has to wait, as for a new link."""
        for role in self._verdicts[_key(ticket)].crashed_roles:
            self._set_aside += self.usable(ticket, self._fleet.ready(role))[:1]

    def placed(self, ticket: Ticket, workers: Sequence[WorkerState]) -> None:
        """Begins a trial if the request needs one. Call it before the workers get its load."""
        is_isolated = _key(ticket) in self._verdicts
        if is_isolated or ticket.request.suspect:
            exclusive = [worker for worker in workers if is_isolated and not worker.shares]
            self._trials[_key(ticket)] = _Trial(ticket, workers, exclusive)

    def answered(self, ticket: Ticket) -> None:
        """Clears a request that was on trial, since it has made a token."""
        if self._trial_of(ticket):
            del self._trials[_key(ticket)]
            self._verdicts.pop(_key(ticket), None)

    def ended(self, ticket: Ticket, now_s: float) -> None:
        if trial := self._trial_of(ticket):
            trial.ended_s = now_s

    def review(self, now_s: float) -> None:
        """Judges each trial that ended without a token, once its workers prove dead or alive."""
        self._set_aside = []
        self._verdicts = {key: v for key, v in self._verdicts.items() if now_s < v.expires_s}
        for key, trial in list(self._trials.items()):
            if trial.ended_s is None:
                continue
            members = self._fleet.workers
            if dead := [worker for worker in trial.workers if worker.name not in members]:
                roles = frozenset(worker.member.role for worker in dead)
                if earlier := self._verdicts.get(key):
                    roles |= earlier.crashed_roles
                was_alone = any(worker in trial.exclusive for worker in dead)
                self._verdicts[key] = _Verdict(roles, was_alone, now_s + VERDICT_S)
            elif any(members[worker.name].heard_s <= trial.ended_s for worker in trial.workers):
                continue
            del self._trials[key]

    def _trial_of(self, ticket: Ticket) -> _Trial | None:
        trial = self._trials.get(_key(ticket))
        return trial if trial is not None and trial.ticket is ticket else None
