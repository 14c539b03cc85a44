import random

import pytest

from shoal.services.kv_cache.blocks import FreeBlocks


def test_no_block_is_lost_or_lent_twice():
    rng, free, held = random.Random(0), FreeBlocks(64), []
    for _ in range(3000):
        if held and (not free.count or rng.random() < 0.5):
            free.give_back(held.pop(rng.randrange(len(held))))
        else:
            held.append(free.take(rng.randint(1, min(free.count, 20))))
        lent = [block for blocks in held for block in blocks]
        assert len(lent) == len(set(lent)) == 64 - free.count
    for blocks in held:
        free.give_back(blocks)
    assert free.take(64) == list(range(64))


def test_a_run_that_fits_is_preferred_to_lower_scraps():
    free = FreeBlocks(10)
    free.take(10)
    free.give_back([7, 0, 2, 5, 6])
    assert free.take(3) == [5, 6, 7]
    assert free.take(2) == [0, 2]


def test_misuse_is_caught():
    free = FreeBlocks(4)
    with pytest.raises(ValueError, match="given back twice"):
        free.give_back([2])
    with pytest.raises(ValueError, match="4 are free"):
        free.take(5)
