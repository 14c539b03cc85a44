import pytest
import torch

from shoal.kernels.interface import SPARSE_BLOCK
from shoal.services.recipes.recipe import Recipe
from shoal.services.recipes.sparsity import Sight, kept_blocks, patterned

KEY_BLOCKS, WIDTH = 24, 64
ALWAYS = [0, 20, 21, 22, 23]


def inputs_of(queries, keys):
    """Returns inputs with one head, whose queries are those of the last sparse block."""
    pages = torch.stack([keys, keys], dim=1).view(-1, 16, 2, 1, WIDTH)
    means = keys.view(KEY_BLOCKS, SPARSE_BLOCK, 1, WIDTH).mean(1)
    return Sight(queries.view(1, SPARSE_BLOCK, 1, 1, WIDTH), means, pages, torch.arange(len(pages)))


@pytest.fixture
def keys():
    return torch.randn(KEY_BLOCKS * SPARSE_BLOCK, WIDTH, generator=torch.Generator().manual_seed(0))


def kept(mask):
    return mask[0, 0].nonzero().flatten().tolist()


def test_a_block_that_the_queries_match_is_kept_and_the_rest_are_not(keys):
    keys[7 * SPARSE_BLOCK : 8 * SPARSE_BLOCK, 0] += 8
    sight = inputs_of(torch.eye(WIDTH)[:1].repeat(SPARSE_BLOCK, 1), keys)
    assert kept(kept_blocks(Recipe(sparsity="flashprefill"), 0, sight)) == sorted([7, *ALWAYS])
    assert kept(patterned("b", sight, 0.25)) == sorted([7, *ALWAYS])
    assert kept(patterned("w", sight, 0.25)) == sorted([19, *ALWAYS])
    everything = Recipe(sparsity="flashprefill", threshold=0)
    assert kept(kept_blocks(everything, 0, sight)) == list(range(KEY_BLOCKS))


def test_lines_find_one_column(keys):
    sight = inputs_of(keys[700].repeat(SPARSE_BLOCK, 1), keys)
    assert 700 // SPARSE_BLOCK in kept(patterned("l", sight, 0.29))


def test_lines_find_both_blocks_that_a_diagonal_crosses(keys):
    sight = inputs_of(keys[660 : 660 + SPARSE_BLOCK].clone(), keys)
    assert kept(patterned("l", sight, 0.29)) == sorted([10, 11, *ALWAYS])
