"""What waits to be deepened must cost no memory on the device."""

import weakref

import torch

from shoal.services.kv_cache.block_manager import BlockManager, Owner
from shoal.services.kv_cache.keys import chain
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import Recipe
from shoal.services.workers.common.pool import BlockPool
from shoal.services.workers.common.steps import StepLoop
from shoal.services.workers.common.timer import StepTimer
from shoal.services.workers.prefill.deepening import Deepener
from shoal.services.workers.prefill.job import PrefillJob


def test_a_hot_prefix_keeps_none_of_its_requests_tensors():
    pool = BlockPool(BlockManager(8, 1, lambda key, change: None))
    deepener = Deepener(16, pool, StepLoop(dict, lambda: None, StepTimer()))
    tokens, recipe = [1] * 128, Recipe(2, repair_share=0.1, sparsity="flashprefill")
    prompt = Prompt(tokens, range(8), recipe, seams=torch.ones(1), key_means={0: torch.ones(1)})
    tensors = [weakref.ref(prompt.seams), weakref.ref(prompt.key_means[0])]
    deepener.consider(PrefillJob(prompt, chain(b"", tokens, 16), Owner(), None, hot_tokens=64))
    del prompt
    assert [tensor() for tensor in tensors] == [None, None]
