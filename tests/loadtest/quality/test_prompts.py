import json

import pytest

from shoal.loadtest.quality.prompts import own_questions
from shoal.services.infra.errors import ShoalError

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = {"id": "1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
MESSAGES = [
    {"role": "user", "content": "Is it cold?", "timestamp": 5},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "-4"},
]


def rendered(tmp_path, tokenizer, **record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    [question] = own_questions([tmp_path / "a.jsonl"], tokenizer, 2048)
    return question.prompt


def test_tools_calls_and_results_reach_the_model(tmp_path, tokenizer):
    text = tokenizer.decode(rendered(tmp_path, tokenizer, messages=MESSAGES, tools=[TOOL], n=2))
    assert '{"name": "weather", "description": "", "parameters": {"type": "object"}}' in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in text
    assert "user\n<tool_response>\n-4\n</tool_response>" in text


def test_tools_that_are_declined_are_not_shown(tmp_path, tokenizer):
    declined = rendered(tmp_path, tokenizer, messages=MESSAGES, tools=[TOOL], tool_choice="none")
    assert declined == rendered(tmp_path, tokenizer, messages=MESSAGES)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": MESSAGES, "tools": [{"function": {}}]}, "tools.0.function.name"),
        ({"messages": MESSAGES, "tools": [TOOL, TOOL]}, "weather is given twice"),
        ({"prompt": "Is it cold?", "tools": [TOOL]}, "tools need messages"),
    ],
)
def test_what_the_gateway_refuses_is_named_with_its_line(tmp_path, tokenizer, record, cause):
    with pytest.raises(ShoalError, match=f"line 1: .*{cause}"):
        rendered(tmp_path, tokenizer, **record)
