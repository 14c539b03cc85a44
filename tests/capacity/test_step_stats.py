import random
from dataclasses import astuple

import pytest

from shoal.services.capacity.step_stats import StepStats
from shoal.services.capacity.steps import DECODE, MIXED, StepCost, StepSize, size_of


def test_costs_are_recovered_from_the_tallies_of_several_workers():
    true = {
        DECODE: StepCost(0.04, 0, 0, 0.003, 2e-5),
        MIXED: StepCost(0.06, 0.002, 1e-6, 0.003, 2e-5),
        "chunk": StepCost(0.01, 5e-4, 7e-7),
    }
    rng, total = random.Random(1), StepStats()
    for _ in range(3):
        of_worker = StepStats()
        for _ in range(20):
            start, streams = rng.randrange(100_000), rng.randint(1, 64)
            spans, context = [range(start, start + rng.randint(1, 512))], rng.randrange(10**6)
            sizes = size_of([], streams, context), size_of(spans, streams, context), size_of(spans)
            for (kind, cost), size in zip(true.items(), sizes, strict=True):
                of_worker.count(kind, size, cost.seconds(size))
        total.add(of_worker.export())
    for kind, cost in total.fit({MIXED: 10, "chunk": 7}).items():
        assert astuple(cost) == pytest.approx(astuple(true[kind]), rel=1e-4)


def test_a_recipe_that_saw_only_short_prompts_takes_its_attention_from_the_others():
    stats, true = (
        StepStats(),
        {"deep": StepCost(0, 3e-3, 3e-6), "shallow": StepCost(0, 1e-3, 1e-6)},
    )
    for kind, starts in {"deep": range(0, 4096, 512), "shallow": [0, 0]}.items():
        for start in starts:
            size = size_of([range(start, start + 512)])
            stats.count(kind, size, true[kind].seconds(size))
    late = size_of([range(7680, 8192)])
    fitted = stats.fit({"deep": 30, "shallow": 10})["shallow"]
    assert fitted.seconds(late) == pytest.approx(true["shallow"].seconds(late))


@pytest.mark.parametrize("steps", [[(1, 0.3), (2, 0.2), (3, 0.1)], [(2, 0.2)], [(2, 0.2)] * 9])
def test_noisy_or_too_few_steps_give_no_negative_cost_and_the_right_mean(steps):
    stats = StepStats()
    for streams, seconds in steps:
        stats.count(DECODE, StepSize(0, 0, streams, 100 * streams), seconds)
    cost = stats.fit({})[DECODE]
    assert min(astuple(cost)) >= 0
    assert cost.seconds(StepSize(0, 0, 2, 200)) == pytest.approx(0.2)
