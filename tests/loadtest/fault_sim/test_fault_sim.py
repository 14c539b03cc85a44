"""The seeded simulation finds nothing in the real code, and finds each bug that is planted."""

import asyncio
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from shoal.cli.main import main
from shoal.loadtest.fault_sim import decode
from shoal.loadtest.fault_sim.model import BLOCK_SIZE
from shoal.loadtest.fault_sim.run import simulate
from shoal.services.infra.errors import InvalidRequestError
from shoal.services.kv_cache import keys
from shoal.services.kv_cache.allocation import Allocation
from shoal.services.kv_cache.block_manager import BlockManager
from shoal.services.kv_cache.handoff_state import HandoffState
from shoal.services.recipes.checking import Checker
from shoal.services.scheduler.core import attempts
from shoal.services.scheduler.core.attempts import Attempts
from shoal.services.scheduler.core.fleet import WorkerState
from shoal.services.scheduler.core.quarantine import Quarantine
from shoal.services.scheduler.core.scheduler import Scheduler
from shoal.services.workers.decode.core import DecodeCore
from shoal.services.workers.decode.sequence import DecodeSequence
from shoal.services.workers.prefill.core import PrefillCore

SEEDS = range(1, 151)


def test_many_seeds_hold_every_invariant():
    runs = [simulate(seed) for seed in SEEDS]
    assert [(run.seed, run.violation) for run in runs if run.violation] == []
    counts = sum((run.counts + run.outcomes for run in runs), Counter())
    faults = "deaths", "freezes", "failed steps", "poisonings", "cancelled"
    overload = "preemptions", "OverloadedError"
    decoding = "drafted tokens", "rows run ahead", "decode repairs", "blocks copied"
    prefill = "prefill chunk", "prefill restore", "prefill deepen"
    assert [
        kind
        for kind in (*faults, *overload, *decoding, *prefill)
        if counts[kind] <= len(SEEDS) / 15
    ] == []


def test_a_seed_replays_in_another_process():
    replay = "from shoal.loadtest.fault_sim.run import *; print(*map(simulate, range(5)))"
    environment = os.environ | {"PYTHONHASHSEED": "5"}
    there = subprocess.check_output(
        [sys.executable, "-P", "-c", replay], env=environment, text=True
    )
    assert there == " ".join(str(simulate(seed)) for seed in range(5)) + "\n"


def changed(owner, name, change):
    """Returns a patch that calls `change` with the real function, and then the arguments."""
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


def every_draft_is_right(apply, core, result):
    planned = zip(result.plan.sequences, result.sequences, strict=True)
    believed = [replace(rows, draft=made.drawn[: len(rows.draft)]) for rows, made in planned]
    return apply(core, replace(result, plan=replace(result.plan, sequences=believed)))


def repair_one_row_late(take_repair, checker, *arguments):
    owed, checker.owed = getattr(checker, "owed", []), take_repair(checker, *arguments)
    return owed


def replays_are_not_checked(apply, core, result):
    believed = [
        replace(rows, checked_rows=min(rows.checked_rows, rows.drawn_rows))
        for rows in result.plan.sequences
    ]
    outcomes = [
        replace(made, attended=made.attended[len(made.attended) - rows.checked_rows :])
        for rows, made in zip(believed, result.sequences, strict=True)
    ]
    plan = replace(result.plan, sequences=believed)
    return apply(core, replace(result, plan=plan, sequences=outcomes))


def repairs_copy_nothing(plan, *arguments):
    planned = plan(*arguments)
    return replace(planned, repairs=[replace(repair, copies=()) for repair in planned.repairs])


def all_follow_the_first_row(plan, *arguments):
    planned = plan(*arguments)
    sequences = [
        replace(rows, follows_row=0) if rows.follows_row else rows for rows in planned.sequences
    ]
    return replace(planned, sequences=sequences)


def restores_go_one_block_too_far(plan, *arguments):
    planned = plan(*arguments)
    if planned.action != "restore":
        return planned
    [rows] = planned.rows
    longer = range(rows.lower.start, rows.lower.stop + BLOCK_SIZE)
    return replace(planned, rows=(replace(rows, lower=longer),))


def chunks_skip_a_row(plan, *arguments):
    planned = plan(*arguments)
    rows = [replace(r, lower=r.lower[1:]) if r.lower.start else r for r in planned.rows]
    return replace(planned, rows=tuple(rows)) if planned.action == "chunk" else planned


def refuse_every_suspect(quarantine, ticket, now_s):
    return InvalidRequestError("it crashed a worker") if ticket.request.suspect else None


WRONG_CACHE = "a sequence's cache holds only its own tokens' rows"
WRONG_FILL = "a row is filled exactly where its sequence takes it to be"
WRONG_TOKEN = "a released token is the one that the exact model draws"
BUGS = {
    "a row is kept after a wrong draft": (
        changed(DecodeCore, "apply", every_draft_is_right),
        WRONG_CACHE,
    ),
    "a token is released before its repair": (
        changed(Checker, "take_repair", repair_one_row_late),
        WRONG_TOKEN,
    ),
    "a replayed answer is not checked": (
        changed(DecodeCore, "apply", replays_are_not_checked),
        WRONG_FILL,
    ),
    "a shared block is repaired in place": (
        (DecodeSequence, "blocks_to_unshare", lambda *_: []),
        WRONG_FILL,
    ),
    "an unshared block is not copied": (
        changed(DecodeCore, "plan", repairs_copy_nothing),
        WRONG_CACHE,
    ),
    "a draft runs past its blocks": (
        (DecodeSequence, "spare_tokens", property(lambda s: s.max_length - 1 - len(s.tokens))),
        "a step stays within its blocks",
    ),
    "a step that runs ahead takes another sequence's token": (
        changed(DecodeCore, "plan", all_follow_the_first_row),
        WRONG_CACHE,
    ),
    "a block that is not cached is restored": (
        changed(PrefillCore, "plan", restores_go_one_block_too_far),
        "only cached blocks are restored",
    ),
    "a chunk skips a row": (changed(PrefillCore, "plan", chunks_skip_a_row), WRONG_CACHE),
    "a resumed prompt is not deepened as before": (
        changed(
            PrefillCore,
            "add",
            lambda add, core, job, request: add(
                core, job, request if request.only_deepens else replace(request, deep_tokens=None)
            ),
        ),
        "a resumed answer has the same cache",
    ),
    "a cancelled read's blocks are reused at once": (
        (decode, "pinned_until_done", lambda allocation, work: asyncio.shield(work)),
        WRONG_CACHE,
    ),
    "repaired blocks are shared": (
        changed(HandoffState, "announced", repaired_blocks_stay_shareable),
        WRONG_FILL,
    ),
    "a repair is read into a shared block": (
        (Allocation, "make_private", lambda allocation, index: False),
        WRONG_FILL,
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
        (Quarantine, "placed", lambda *_: None),  # which would refuse it sooner
        "kills a bounded number of workers",
    ),
    "a request is refused without a trial": (
        (Quarantine, "holds", lambda quarantine, ticket: ticket.request.suspect),
        (Quarantine, "refusal", refuse_every_suspect),
        "only a deadly request is refused",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    *patches, invariant = BUGS[bug]
    for patch in patches:
        monkeypatch.setattr(*patch)
    violations = (simulate(seed).violation for seed in SEEDS)
    assert any(invariant in violation for violation in violations if violation)


def test_the_command_prints_the_seed_to_replay(monkeypatch, capsys):
    monkeypatch.setattr(WorkerState, "remove", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert main(["bench", "--only=simulation", "--first-seed=7"]) == 1
    assert "--only simulation --first-seed 7 --seeds 1" in capsys.readouterr().err
