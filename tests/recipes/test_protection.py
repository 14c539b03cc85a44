import pytest

from shoal.services.recipes.protection import Spelling


@pytest.mark.parametrize("gap", ["\n\n", "\r\n\r\n", "\n \t\n", "\n\n\n"])
def test_the_last_paragraph_of_a_long_message_is_the_question(tokenizer, gap):
    message = f"{'A long document. ' * 200}{gap}What is\nits subject?"
    tokens = tokenizer.encode_request(message)
    question = Spelling(tokenizer, tokens).protected([("user", message)], [])[-1]
    assert tokenizer.decode(tokens[question.start : question.stop]) == "What is\nits subject?"
