"""Each family under the recipes and across ranks, in one process."""

import pytest
import torch

from shoal.services.recipes.recipe import EXACT, Recipe
from support.methods import lab_of, profile_of
from support.models import MORE_FAMILIES, TOKENS, Oracle, logits_across_ranks

PROMPT = TOKENS[:321]


@pytest.mark.parametrize("name", MORE_FAMILIES)
def test_recipes_that_skip_nothing_write_the_exact_cache(tiny_of, name):
    model = tiny_of(name)
    recipes = {
        "last layer": Recipe(3, tail=1, fill="identity"),  # whose input is the seam itself
        "all repaired": Recipe(1, tail=40, repair_share=1.0, fill="identity"),
        "all blocks kept": Recipe(sparsity="flashprefill", threshold=1e-9),
    }
    if model.spec.latent:
        del recipes["all blocks kept"]
    engine = lab_of(model, profile_of(model.spec, recipes))
    engine.read([PROMPT], EXACT).continue_with(PROMPT)
    exact = engine.pages(320).clone()
    for recipe in recipes.values():
        engine.pages(320).fill_(torch.nan)
        engine.read([PROMPT], recipe).continue_with(PROMPT)
        torch.testing.assert_close(engine.pages(320), exact, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", MORE_FAMILIES)
def test_two_ranks_give_the_logits_of_transformers(tiny_of, name, tmp_path):
    model, tokens = tiny_of(name), TOKENS[:130]
    logits = logits_across_ranks(model, tokens, tmp_path)
    torch.testing.assert_close(logits, Oracle(model.folder).logits(tokens), atol=1e-3, rtol=1e-4)


def test_dropping_rows_is_refused_where_layers_differ_in_rope(tiny_of):
    with pytest.raises(ValueError, match="fill none cannot be used on a model with layers of"):
        Recipe(2, fill="none").check_fit(tiny_of("smollm3").spec)
