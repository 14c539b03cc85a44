import pytest

from shoal.services.evaluation.needles import make_needle, split_sentences


@pytest.mark.parametrize("prose", ["", "One short line. And another!", "x" * 5000])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_prompt_has_the_length_asked_for_and_states_its_answer_once(tokenizer, prose, seed):
    needle = make_needle(tokenizer, 700, seed, split_sentences(prose))
    prompt = needle.prompt(tokenizer)
    assert len(prompt) == pytest.approx(700, abs=4)
    assert tokenizer.decode(prompt).count(needle.facts[0].value) == 1
    assert needle.facts[0].value.isdigit() == (seed == 0)


def test_another_fact_is_no_answer(tokenizer):
    needle = make_needle(tokenizer, 300, seed=1)
    assert needle.is_answered_by(f'"{needle.facts[0].value.title()}".')
    assert not needle.is_answered_by(" ".join(fact.sentence for fact in needle.facts[1:]))
