import torch

from shoal.kernels.reference.fp8 import round_to_fp8
from shoal.services.engine.decoder import Feed
from shoal.services.quality.trials import mean_kl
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
        logits.append(decoder.logits(Feed(tokens[-8:], len(tokens) - 8, BLOCKS)).cpu())
    assert 1e-5 < mean_kl(*logits) < 0.05
    assert ("simulated" in caplog.text) == (loader.device.kernels.fp8_linear is None)
