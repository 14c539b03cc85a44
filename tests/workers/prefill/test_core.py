"""What a prefill worker chooses to do in each step. No model is needed to tell."""

import pytest

from shoal.services.kv_cache.block_manager import BlockManager, Owner
from shoal.services.kv_cache.keys import chain
from shoal.services.recipes.recipe import EXACT, Recipe
from shoal.services.workers.prefill.core import (
    Position,
    PrefillCore,
    PrefillRequest,
    PrefillResult,
)

SHALLOW = Recipe(2, repair_share=0.1)
SIZE = 16


class Worker:
    """The real core and block manager. Each step's rows are stored as far as there is room."""

    def __init__(self, chunk_tokens=128, slots=1000, is_recurrent=False):
        self.store = BlockManager(slots, 1, lambda key, change: None)
        self.core = PrefillCore(self.store.entries.get, SIZE, chunk_tokens, 2, is_recurrent)
        self.endings, self._requests, self._positions, self._now_s = {}, [], {}, 0

    def add(self, length, text=0, recipe=EXACT, **fields):
        body = length - (32 if recipe.split else 0)
        digests, job = chain(b"", [text] * length, SIZE), len(self._requests)
        request = PrefillRequest(recipe, length, body, -(-length // SIZE), digests, **fields)
        self._requests.append(request)
        self._positions[job] = Position(job, 0, 0)
        self.core.add(job, request)
        return job

    def keep(self, job, form, blocks):
        for key in ((form, self._requests[job].digests[block]) for block in blocks):
            if key not in self.store.entries and self.store.available:
                self.store.put(key, self.store.take(1)[0], Owner())

    def step(self):
        """Returns the action, and for each prompt its rows: the lower ones, if it has any."""
        self._now_s += 1
        plan = self.core.plan(self._now_s)
        for rows in plan.rows:
            before, recipe = self._positions[rows.job], self._requests[rows.job].recipe
            done, deep = max(before.done, rows.lower.stop), before.deep + len(rows.upper)
            self._positions[rows.job] = Position(rows.job, done, deep)
            self.keep(rows.job, recipe.form, range(done // SIZE))
            self.keep(rows.job, recipe.deep_form, range(deep // SIZE))
        result = PrefillResult(plan.action, tuple(self._positions[r.job] for r in plan.rows))
        self.endings |= {ending.job: ending for ending in self.core.apply(result)}
        return plan.action, {rows.job: rows.lower or rows.upper for rows in plan.rows}

    def run(self):
        return [self.step() for _ in iter(lambda: bool(self.core.jobs), False)]


def test_a_short_prompt_shares_a_step_with_a_long_one_and_ends_first():
    worker = Worker()
    long, short = worker.add(200), worker.add(40, text=1)
    assert worker.run() == [
        ("chunk", {long: range(88), short: range(40)}),
        ("finish", {short: range(0)}),
        ("chunk", {long: range(88, 200)}),
        ("finish", {long: range(0)}),
    ]


def test_prompts_with_one_prefix_compute_it_once_and_never_restore_the_last_token():
    worker = Worker()
    first, second = worker.add(128), worker.add(128)
    assert worker.run() == [
        ("chunk", {first: range(128)}),
        ("finish", {first: range(0)}),
        ("restore", {second: range(112)}),
        ("chunk", {second: range(112, 128)}),
        ("finish", {second: range(0)}),
    ]
    endings = worker.endings.values()
    assert [(ending.started_s, ending.cached_tokens) for ending in endings] == [(1, 0), (3, 112)]


def test_a_withdrawn_prompt_gets_no_more_steps():
    worker = Worker()
    gone, other = worker.add(1000), worker.add(1000, text=1)
    worker.step()
    worker.core.remove(gone)
    assert {job for _, rows in worker.run() for job in rows} == {other}


def test_a_chunk_never_splits_a_sparse_block():
    worker = Worker(chunk_tokens=100)
    job = worker.add(330, recipe=Recipe(sparsity="flashprefill"))
    assert [rows[job].stop for _, rows in worker.run()[:-1]] == [64, 128, 228, 328, 330]


@pytest.mark.parametrize(("deep_tokens", "restored"), [(None, 64), (0, 0), (32, 32), (96, 64)])
def test_deep_rows_come_from_the_store_unless_a_number_is_asked_for(deep_tokens, restored):
    worker = Worker()
    job = worker.add(160, recipe=SHALLOW, deep_tokens=deep_tokens)
    worker.keep(job, SHALLOW.form, range(8))
    worker.keep(job, SHALLOW.deep_form, [0, 1, 2, 3, 5])
    [rows] = worker.core.plan(0).rows
    assert (rows.lower, rows.upper) == (range(128), range(restored))
    deepened = [rows[job] for action, rows in worker.run() if action == "deepen"]
    assert deepened == ([range(64, 96)] if deep_tokens == 96 else [])


@pytest.mark.parametrize(("snapshots", "end"), [([], None), ([3, 7, 11], 128), ([11, 15], 192)])
def test_with_recurrent_layers_a_hit_ends_at_a_snapshot(snapshots, end):
    """A step restores 8 blocks, unless the nearest snapshot is further."""
    worker = Worker(chunk_tokens=32, is_recurrent=True)
    job = worker.add(400)
    worker.keep(job, EXACT.form, range(20))
    worker.keep(job, EXACT.state_form, snapshots)
    assert worker.step() == (("restore", {job: range(end)}) if end else ("chunk", {job: range(32)}))


def test_a_prefix_is_hot_after_its_second_hit():
    worker = Worker()
    for length in (160, 96, 160, 160):
        worker.add(length, recipe=SHALLOW)
        worker.run()
    assert [ending.hot_tokens for ending in worker.endings.values()] == [0, 0, 64, 128]


def test_idle_deepening_takes_small_steps_and_waits_for_any_request():
    worker = Worker(chunk_tokens=256)
    idle = worker.add(160, recipe=SHALLOW, deep_tokens=64, only_deepens=True)
    worker.keep(idle, SHALLOW.form, range(4))
    assert [worker.step(), worker.step()] == [
        ("restore", {idle: range(64)}),
        ("deepen", {idle: range(32)}),
    ]
    request = worker.add(20, text=1)
    assert worker.run() == [
        ("chunk", {request: range(20)}),
        ("finish", {request: range(0)}),
        ("deepen", {idle: range(32, 64)}),
    ]


@pytest.mark.parametrize(
    ("stored", "actions"), [(0, ["abandon"]), (4, ["restore", "deepen", "deepen"])]
)
def test_idle_deepening_gives_up_on_what_was_evicted_or_does_not_fit(stored, actions):
    worker = Worker(slots=5)
    idle = worker.add(160, recipe=SHALLOW, deep_tokens=64, only_deepens=True)
    worker.keep(idle, SHALLOW.form, range(stored))
    assert [action for action, _ in worker.run()] == actions
