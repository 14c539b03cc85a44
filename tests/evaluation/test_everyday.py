import json
import shutil

import pytest

from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.everyday import KINDS, everyday_document
from shoal.services.evaluation.questions import shared_length


@pytest.mark.parametrize("kind", KINDS)
def test_questions_share_a_long_opening_and_fill_their_length(tokenizer, kind):
    prompts = everyday_document(tokenizer, kind, 1024, 0).prompts
    assert len({tuple(prompt) for prompt in prompts}) == 5
    assert max(map(len, prompts)) == 1024
    assert shared_length(prompts) > 940
    assert all(
        "<|im_start|>assistant\n" in tokenizer.decode(p[-48:], special=True) for p in prompts
    )
    assert everyday_document(tokenizer, kind, 1024, 0).prompts == prompts
    assert shared_length([prompts[0], everyday_document(tokenizer, kind, 1024, 1).prompts[0]]) < 99


@pytest.mark.parametrize("tokens", [8, 200])
def test_a_length_too_short_for_the_details_is_still_kept_to(tokenizer, tokens):
    for kind in KINDS:
        assert max(map(len, everyday_document(tokenizer, kind, tokens, 0).prompts)) == tokens


def test_a_model_without_a_chat_template_gets_a_transcript(checkpoint, tmp_path):
    shutil.copy(checkpoint.folder / "tokenizer.json", tmp_path)
    config = json.loads((checkpoint.folder / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    plain = Tokenizer(tmp_path)
    prompt = everyday_document(plain, "tools", 700, 0).prompts[0]
    assert "\n\nTool: [" in plain.decode(prompt)
