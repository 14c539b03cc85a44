import pytest

from shoal.services.scheduler.core.chunking import plan_chunks


@pytest.mark.parametrize(
    ("remaining", "budget", "expected"),
    [
        ([], 512, []),
        ([4000], 512, [512]),
        ([100, 50, 30], 512, [100, 50, 30]),
        ([4000, 3000, 60], 512, [256, 196, 60]),
        ([4000, 200, 200, 200], 512, [256, 200, 56, 0]),
        ([4000, 4000], 512, [512, 0]),
        ([5, 1], 1, [1, 0]),
    ],
)
def test_short_prompts_go_first_but_the_oldest_never_starves(remaining, budget, expected):
    assert plan_chunks(remaining, budget) == expected
