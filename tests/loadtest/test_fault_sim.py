"""The seeded simulation finds nothing in the real code, and finds each bug that is planted."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from shoal.cli.main import main
from shoal.loadtest.fault_sim import workers
from shoal.loadtest.fault_sim.run import simulate
from shoal.services.kv_cache import keys
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.scheduler.core import attempts
from shoal.services.scheduler.core.attempts import Attempts
from shoal.services.scheduler.core.fleet import WorkerState
from shoal.services.scheduler.core.scheduler import Scheduler


def test_hundreds_of_seeds_hold_every_invariant():
    runs = [simulate(seed) for seed in range(1, 301)]
    assert [(run.seed, run.violation) for run in runs if run.violation] == []
    log = "\n".join(line for run in runs for line in run.log)
    for event in ("dies", "freezes", "is preempted", "poisons", "cancelled", "OverloadedError"):
        assert log.count(event) > 20


def test_a_seed_replays_in_another_process():
    replay = "from shoal.loadtest.fault_sim.run import *; print(*map(simulate, range(5)))"
    environment = os.environ | {"PYTHONHASHSEED": "5"}
    there = subprocess.check_output(
        [sys.executable, "-P", "-c", replay], env=environment, text=True
    )
    assert there == " ".join(str(simulate(seed)) for seed in range(5)) + "\n"


def changed(owner, name, change):
    """`change` gets the real function, and then the arguments."""
    real = getattr(owner, name)
    return owner, name, lambda *arguments: change(real, *arguments)


def repaired_blocks_stay_shareable(announced, handoff, *arguments):
    before = dict(handoff._unmodified)
    first = announced(handoff, *arguments)
    handoff._unmodified = before | handoff._unmodified
    return first


def one_place_too_many(admit, scheduler, *arguments):
    policy = scheduler.policy
    scheduler.policy = replace(policy, max_requests=policy.max_requests + 1)
    try:
        admit(scheduler, *arguments)
    finally:
        scheduler.policy = policy


WRONG_CACHE = "an answer comes only from its own prompt's cache"
BUGS = {
    "a cancelled read's blocks are reused at once": (
        (workers, "pinned_until_done", lambda allocation, work: asyncio.shield(work)),
        WRONG_CACHE,
    ),
    "repaired blocks are shared": (
        changed(HandoffState, "announced", repaired_blocks_stay_shareable),
        WRONG_CACHE,
    ),
    "a repair is read into a shared block": (
        (Allocation, "make_private", lambda allocation, index: False),
        WRONG_CACHE,
    ),
    "keys forget the salt": (
        changed(keys, "root_digest", lambda real, fields: real(fields | {"salt": ""})),
        WRONG_CACHE,
    ),
    "cached blocks stay pinned": (
        (BlockManager, "unpin", lambda manager, keys: None),
        "pins a block",
    ),
    "a tenant's cap is ignored": (
        (BlockManager, "make_allowance", lambda *_: True),
        "than its cap",
    ),
    "load outlives its request": ((WorkerState, "remove", lambda *_: None), "load ends with"),
    "the queue's bound is off by one": (
        changed(Scheduler, "_admit", one_place_too_many),
        "the queue is bounded",
    ),
    "a resumed answer forgets its recipe": (
        (Attempts, "heard", lambda self, token, *_: self.answer.append(token)),
        "a resumed answer has the same cache",
    ),
    "a deadly request is retried too often": (
        (attempts, "MAX_FAILURES_IN_A_ROW", 5),
        "kills a bounded number of workers",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    planted, invariant = BUGS[bug]
    monkeypatch.setattr(*planted)
    violations = (simulate(seed).violation for seed in range(1, 301))
    assert invariant in next(filter(None, violations), "no seed found it")


def test_the_command_prints_the_seed_to_replay(monkeypatch, capsys):
    monkeypatch.setattr(WorkerState, "remove", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert main(["bench", "--only=simulation", "--first-seed=7"]) == 1
    assert "--only simulation --first-seed 7 --seeds 1" in capsys.readouterr().err
