import pytest
import torch

from shoal.kernels.reference.fp4 import round_to_fp4
from shoal.kernels.reference.fp8 import round_to_fp8
from shoal.services.engine.cache import PagedCache
from shoal.services.engine.decoder import SequenceChunk
from shoal.services.engine.hardware.device import open_device
from shoal.services.evaluation.trials import mean_kl
from shoal.services.recipes.int8_cache import Int8Packing, round_slots
from shoal.services.recipes.loading import load_prefiller
from shoal.services.recipes.prompt import Prompt
from shoal.services.recipes.recipe import EXACT, Recipe
from support.models import BLOCKS, load_engine


def test_rounding_keeps_four_significant_bits_at_each_rows_own_scale():
    x = torch.tensor([448.0, 17.1, -2.9, 0.0])
    rounded = round_to_fp8(torch.stack([x, x / 1024, 0 * x]))
    expected = torch.tensor([448.0, 18, -3, 0])
    assert torch.equal(rounded, torch.stack([expected, expected / 1024, 0 * x]))


def test_fp8_differs_from_exact_but_little_and_says_that_it_is_simulated(
    checkpoint, tokenizer, caplog
):
    loader, decoder = load_engine(checkpoint)
    tokens = tokenizer.encode_request("Name three rivers in Europe, and say where each one ends.")
    recipes, logits = [EXACT, Recipe(precision="fp8")], []
    prefiller = load_prefiller(loader, decoder.model.cache, recipes, {})
    for recipe in recipes:
        prefiller.run(Prompt(tokens[:-8], BLOCKS, recipe), 64)
        logits.append(decoder.logits(SequenceChunk(tokens[-8:], len(tokens) - 8, BLOCKS)).cpu())
    assert 1e-5 < mean_kl(*logits) < 0.05
    assert ("simulated" in caplog.text) == (loader.device.kernels.fp8_linear is None)


def test_fp4_has_eight_magnitudes_and_a_scale_for_each_16():
    x = torch.tensor([6, 0.2, 0.3, 0.8, 1.4, 1.9, 2.4, 2.6, 3.4, 3.6, 4.9, 5.1, -5.1, -0.3, 0, 1])
    expected = torch.tensor([6, 0, 0.5, 1, 1.5, 2, 2, 3, 3, 4, 4, 6, -6, -0.5, 0, 1])
    rounded = round_to_fp4(torch.cat([x, x / 64, 0 * x])[None])
    torch.testing.assert_close(rounded[0], torch.cat([expected, expected / 64, 0 * x]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_an_8_bit_cache_is_close_and_packing_it_loses_nothing_more(tiny, dtype):
    cache = PagedCache(tiny.spec, 3, 16, open_device(dtype=dtype))
    torch.manual_seed(0)
    scales = 10 ** torch.randint(-3, 4, (*cache.layers.shape[:-1], 1)).float()
    cache.layers.copy_(torch.randn(cache.layers.shape) * scales)
    cache.layers[0, 0, 0] = 0
    true = cache.layers.float().clone()
    round_slots(cache.layers, torch.arange(3 * 16))
    assert ((cache.layers - true).abs() <= true.abs().amax(-1, keepdim=True) / 127).all()

    pages = cache.layers.transpose(0, 1).flatten(2).contiguous().view(torch.int64)
    packing = Int8Packing(cache, is_int8=True)
    packed = packing.pack(pages)
    assert packed.shape[1] == packing.pages(4) < 4
    assert torch.equal(
        packing.unpack(packed, 4).view(cache.layers.dtype), pages.view(cache.layers.dtype)
    )
