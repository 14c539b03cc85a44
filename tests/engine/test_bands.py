from hypothesis import given
from hypothesis import strategies as st

from shoal.services.engine.bands import Fold

POOL = 1000


@given(st.integers(2, 40), st.data(), st.integers(1, 5000), st.integers(1, 5000))
def test_a_folded_prompt_gives_every_page_a_home_of_its_own(layers, data, tokens, kept):
    fold = Fold.of(layers, data.draw(st.integers(1, layers - 1)), tokens, kept, 16)
    held = range(7, 7 + fold.blocks + 2)
    bands = fold.bands(held, POOL, dropped=0, first=0)
    pages = [at * POOL + block for band in bands for at in band.layers for block in band.blocks]
    assert [layer for band in bands for layer in band.layers] == list(range(layers))
    assert len(pages) == fold.split * (fold.lower_blocks + 2) + (layers - fold.split) * (
        fold.upper_blocks + 2
    )
    assert len({*pages}) == len(pages)
    assert all(page % POOL in held and page // POOL < layers for page in pages)


def test_a_prompt_without_its_upper_quarter_holds_three_quarters_of_the_blocks():
    fold = Fold.of(32, 24, tokens=8192, most_kept=36, block_size=16)
    assert (fold.lower_blocks, fold.blocks) == (512, 385)
